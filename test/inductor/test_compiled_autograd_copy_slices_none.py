# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import EnableTestCase, leaf, NoGradient

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class Double_(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.add_(1)
        return grad * 2, None


class TestCopySlicesNone(EnableTestCase):
    def test_no_gradient_reaches_the_write(self, device):
        def job(context):
            calls, x = torch.zeros((), device=device), leaf(device, 1, 2, 3)
            hidden = x + 1
            Double_.apply(hidden[1:], calls)
            with context:
                (NoGradient.apply(hidden) + x).sum().backward()
            return x.grad, calls

        self.assertSameAsEager(job, fullgraph=True)


instantiate_device_type_tests(TestCopySlicesNone, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
