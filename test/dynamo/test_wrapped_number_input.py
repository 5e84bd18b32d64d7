# Owner(s): ["oncall: pt2"]

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


@instantiate_parametrized_tests
class TestWrappedNumberInput(TestCase):
    @parametrize("divisor", [3, 0.5])
    def test_compiled_code_reads_its_value(self, divisor):
        values = []

        def compiler(gm, inputs):
            def run(*args):
                # As Inductor's wrapper does, to pass a CPU scalar to a Triton kernel.
                tensors = filter(torch.is_tensor, args)
                values.extend(x.item() for x in tensors if x.dim() == 0)
                return gm(*args)

            return make_boxed_func(run)

        x = torch.ones(2, requires_grad=True)
        backend = aot_autograd(fw_compiler=compiler)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
            (x / divisor).backward(torch.ones(2))
        self.assertEqual(values, [divisor])
        self.assertEqual(x.grad, x / divisor)


if __name__ == "__main__":
    run_tests()
