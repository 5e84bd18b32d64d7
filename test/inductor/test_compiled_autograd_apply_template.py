# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo.compiled_autograd import _enable
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0]


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


class TestApplyTemplate(TestCase):
    def test_is_captured_once(self, device):
        forward = torch.compile(
            lambda f, x: f.apply(x), backend="eager", fullgraph=True
        )
        compiler = torch.compile(backend="aot_eager")
        for function in (Square, Square, Triple, Square):
            x = torch.randn(3, device=device, requires_grad=True)
            loss = forward(function, x).sum()
            with _enable(compiler):
                loss.backward()
            self.assertEqual(x.grad, *torch.autograd.grad(function.apply(x).sum(), x))
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)


instantiate_device_type_tests(TestApplyTemplate, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
