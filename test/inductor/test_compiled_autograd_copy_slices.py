# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import CompiledAutogradTestCase, NoGradient, nonreentrant

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


VIEWS = [lambda t: t[1:, 1:3], lambda t: t[::2], lambda t: t[1], lambda t: t[:, 1]]


def in_place_product(calls, breaks=False):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x.clone(), y)
            ctx.mark_dirty(x)
            return x.mul_(y)

        @staticmethod
        def backward(ctx, grad):
            if breaks:
                torch._dynamo.graph_break()
            calls.add_(1)
            x, y = ctx.saved_tensors
            return grad * y, grad * x

    return Product.apply


def matrix(device):
    return torch.linspace(0.1, 1, 12, device=device).view(3, 4).requires_grad_()


class TestCopySlices(CompiledAutogradTestCase):
    def test_cut_inside_the_backward_of_a_write_to_a_view(self, device):
        def job(context):
            calls, x = torch.zeros((), device=device), matrix(device)
            mul_ = in_place_product(calls, breaks=True)
            for view in VIEWS:

                def layer(x, view=view):
                    hidden = x + 1
                    mul_(view(hidden), view(x.cos()))
                    return hidden

                loss = nonreentrant(layer, x).square().sum()
                with context:
                    loss.backward()
            return x.grad, calls

        self.assertSameAsEager(job)

    @parametrize("checkpointed", [False, True])
    def test_pin_no_gradient_reaches_the_write(self, device, checkpointed):
        def job(context):
            calls, x = torch.zeros((), device=device), matrix(device)

            def layer(x):
                hidden = x + 1
                in_place_product(calls)(hidden[1:], x.cos()[1:])
                return NoGradient.apply(hidden) + x

            loss = (nonreentrant(layer, x) if checkpointed else layer(x)).sum()
            with context:
                loss.backward()
            return x.grad, calls

        self.assertSameAsEager(job, fullgraph=True)


instantiate_device_type_tests(TestCopySlices, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
