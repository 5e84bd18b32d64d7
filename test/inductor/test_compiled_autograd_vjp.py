# Owner(s): ["module: inductor"]

import torch
from torch._dynamo import compiled_autograd
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def vjp(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class TestVjp(TestCase):
    def test_vjp_instead_of_backward(self, device):
        x = torch.randn(3, device=device, requires_grad=True)
        with compiled_autograd._enable(
            torch.compile(backend="aot_eager", fullgraph=True)
        ):
            Cube.apply(x).sum().backward()
        self.assertEqual(x.grad, 3 * x**2)


instantiate_device_type_tests(TestVjp, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
