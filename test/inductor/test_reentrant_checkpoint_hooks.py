# Owner(s): ["module: inductor"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.autograd import forward_ad
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


class TestReentrantCheckpointUnderHooks(TestCase):
    def test_input_gets_its_gradient(self, device):
        x, weight = (
            torch.randn(3, device=device, requires_grad=True) for _ in range(2)
        )
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().clone(), lambda t: t
        ):
            y = checkpoint(lambda t: t * weight, x * 2, use_reentrant=True)
        with torch.compiler.compiled_autograd(torch.compile(backend="aot_eager")):
            y.sum().backward()
        self.assertEqual((x.grad, weight.grad), (weight * 2, x * 2))

    def test_backward_sees_the_flag(self, device):
        class CountsFlags(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, constant):
                ctx.save_for_backward(x, constant)
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                x, constant = ctx.saved_tensors
                return grad * (x.requires_grad + 2 * constant.requires_grad), None

        x = torch.randn(3, device=device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t):
            y = CountsFlags.apply(x, x.detach())
        with torch.compiler.compiled_autograd(torch.compile(backend="aot_eager")):
            y.sum().backward()
        self.assertEqual(x.grad, torch.ones_like(x))

    @parametrize("for_forward", ["", "before", "after"])
    def test_saved_output(self, device, for_forward):
        class CountsFlags(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                output, constant, inner = x.exp(), x.exp(), x.exp()
                ctx.mark_non_differentiable(constant)
                if for_forward == "before":
                    ctx.save_for_forward(output)
                ctx.save_for_backward(output, constant, inner)
                if for_forward == "after":
                    ctx.save_for_forward(output)
                return output, constant

            @staticmethod
            def backward(ctx, grad, _):
                flags = [t.requires_grad for t in ctx.saved_tensors]
                return grad * (flags[0] + 2 * flags[1] + 4 * flags[2])

            @staticmethod
            def jvp(ctx, tangent):
                return tangent * len(ctx.saved_tensors), None

        x = torch.randn(3, device=device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t):
            y, _ = CountsFlags.apply(x)
            with forward_ad.dual_level():
                dual, _ = CountsFlags.apply(forward_ad.make_dual(x, torch.ones_like(x)))
                tangent = forward_ad.unpack_dual(dual).tangent
        self.assertEqual(tangent, torch.full_like(x, bool(for_forward)))
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="aot_eager")
        ):
            y.sum().backward()
        self.assertEqual(x.grad, torch.ones_like(x))


instantiate_device_type_tests(
    TestReentrantCheckpointUnderHooks, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
