# Owner(s): ["module: dynamo"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("errors_test::reject", mutates_args=())
def reject(x: torch.Tensor) -> torch.Tensor:
    raise ValueError("gradient overflow")


reject.register_fake(torch.empty_like)


class TestGraphModuleErrors(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    @parametrize("backend", ["eager", "aot_eager"])
    def test_kernel_error_in_a_compiled_backward(self, device, backend):
        y = torch.ones(2, device=device, requires_grad=True) * 2
        y.register_hook(lambda grad: reject(grad))
        with compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
            with self.assertRaisesRegex(ValueError, "gradient overflow"):
                y.sum().backward()

    def test_builtin_error_in_a_compiled_graph_module(self, device):
        module = torch.fx.symbolic_trace(lambda x: torch.linalg.cholesky(x))
        compiled = torch.compile(module, backend="eager", fullgraph=True)
        with self.assertRaisesRegex(torch.linalg.LinAlgError, "positive-definite"):
            compiled(-torch.eye(2, device=device))


instantiate_device_type_tests(
    TestGraphModuleErrors, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
