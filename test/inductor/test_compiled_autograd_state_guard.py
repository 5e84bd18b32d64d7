# Owner(s): ["module: compiled autograd"]

import contextlib

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestBackwardStateGuard(TestCase):
    def test_forward_with_a_hook_works_with_compiled_autograd_off(self, device):
        @torch.compile(backend="aot_eager")
        def forward(x):
            y = x.sin()
            y.register_hook(lambda grad: grad * 2)
            return y.sum()

        compiler = torch.compile(backend="eager")
        for context in (compiled_autograd._enable(compiler), contextlib.nullcontext()):
            x = torch.ones(2, device=device, requires_grad=True)
            with context:
                forward(x).backward()
            self.assertEqual(x.grad, 2 * x.detach().cos())
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)


instantiate_device_type_tests(
    TestBackwardStateGuard, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
