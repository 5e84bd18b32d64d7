# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import EnableTestCase, leaf

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Recompute(torch.autograd.Function):
    """A reentrant checkpoint, as training libraries write their own."""

    @staticmethod
    def forward(ctx, fn, x):
        ctx.fn, ctx.x = fn, x.detach()
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.fn(ctx.x.requires_grad_()).backward(grad)
        return None, ctx.x.grad


class TestCurrentGrad(EnableTestCase):
    def test_weight_tied_across_a_nested_backward(self, device):
        def job(context):
            weight = leaf(device, 1, 4)
            loss = Recompute.apply(lambda t: t * weight, weight.sin()).sum()
            with context:
                loss.backward()
            return weight.grad

        self.assertSameAsEager(job)

    @parametrize("new", ["tensor", "none"])
    def test_hook_replaces_grad(self, device, new):
        def job(context):
            weight = leaf(device, 1, 4)
            weight.grad = torch.ones_like(weight)

            def replace(grad):
                weight.grad = grad * 5 if new == "tensor" else None

            hidden = weight.sin()
            hidden.register_hook(replace)
            with context:
                hidden.cos().sum().backward()
            return weight.grad

        self.assertSameAsEager(job)


instantiate_device_type_tests(TestCurrentGrad, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
