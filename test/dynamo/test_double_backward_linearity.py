# Owner(s): ["module: aotdispatch"]

import torch
import torch.nn.functional as F
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def identity_with(backward):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda x: Identity.apply(x)


def clip(grad, x=None):
    return grad.clamp(-0.1, 0.1)


@torch.library.custom_op("linearity::clipped", mutates_args=())
def clipped_op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


clipped_op.register_fake(torch.empty_like)
clipped_op.register_autograd(lambda ctx, grad: clip(grad))


def hooked(x):
    x.register_hook(lambda grad: clip(grad))
    return x


class AddsALoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


clipped = identity_with(clip)

NOT_LINEAR = {
    "clip": clipped,
    "custom_op": clipped_op,
    "hook": hooked,
    "sign": identity_with(lambda g, x: g.sign()),
    "norm": identity_with(lambda g, x: g / g.norm()),
    "renorm": identity_with(lambda g, x: g[None].renorm(2, 0, 0.1)[0]),
    "positive": identity_with(lambda g, x: g * (g > 0)),
    "top_k": identity_with(
        lambda g, x: torch.zeros_like(g).scatter(0, *g.topk(1)[::-1])
    ),
    "in_place": identity_with(lambda g, x: g.clone().relu_()),
    "decay": identity_with(lambda g, x: g + 0.1 * x),
}

LINEAR = {
    "reversal": lambda g, x: -2 * g,
    "clipped_by_input": lambda g, x: g.masked_fill(x.abs() > 0.5, 0),
    "centered": lambda g, x: (g - g.mean()) / x.exp(),
    "summed_into_zeros": lambda g, x: torch.zeros_like(g).addcmul_(g, x),
    "written_into_empty": lambda g, x: torch.empty_like(g).copy_(g.flip(0)),
    "padded": lambda g, x: F.pad(g[1:], (1, 0)),
}


def slope_of(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


LOSSES = {
    "value_and_slope": lambda y, x: (y + slope_of(y, x)).sum(),
    "two_slopes": lambda y, x: (slope_of(y, x) * slope_of(y[0], x)).sum(),
    "third_order": lambda y, x: slope_of(slope_of(y, x), x).sum(),
    "slope": lambda y, x: slope_of(y, x).square().sum(),
}


class TestLinearity(TestCase):
    def grads(self, device, fn, loss="value_and_slope"):
        x, weight = (
            torch.linspace(a, 0.9, 3, device=device, requires_grad=True)
            for a in (0.1, 0.4)
        )
        LOSSES[loss](fn(x, weight), x).backward()
        return x.grad, weight.grad

    def compiled(self, fn):
        return torch.compile(fn, backend="aot_eager", fullgraph=True)

    def assertLikeEager(self, device, fn, *loss):
        counters.clear()
        actual = self.grads(device, self.compiled(fn), *loss)
        self.assertEqual(actual, self.grads(device, fn, *loss))
        self.assertEqual(counters["stats"]["unique_graphs"], 2)

    def assertRefused(self, device, fn, *loss):
        with self.assertRaisesRegex(RuntimeError, "not linear in its gradient"):
            self.grads(device, self.compiled(fn), *loss)

    @parametrize("name", NOT_LINEAR)
    def test_gradient_in_parts_raises(self, device, name):
        self.assertRefused(device, lambda x, w: NOT_LINEAR[name](x * w).sin())

    @parametrize("loss", ["two_slopes", "third_order"])
    def test_other_ways_to_two_copies(self, device, loss):
        self.assertRefused(device, lambda x, w: clipped(x * w).sin(), loss)

    def test_function_that_the_first_derivative_does_not_reach(self, device):
        self.assertRefused(device, lambda x, w: (x * clipped(w)).sin())

    def test_gradient_that_would_be_added_twice(self, device):
        self.assertRefused(device, lambda x, w: AddsALoss.apply(x, w.sum()).sin())

    def test_sizes_that_depend_on_data(self, device):
        self.assertRefused(device, lambda x, w: clipped(x * w)[x > 0.2].sin().sum())

    def test_pin_whole_gradient_is_as_in_eager(self, device):
        self.assertLikeEager(device, lambda x, w: clipped(x * w).sin(), "slope")

    def test_pin_function_after_all_that_is_saved(self, device):
        self.assertLikeEager(device, lambda x, w: clipped((x * w).sin()))

    @parametrize("name", LINEAR)
    def test_pin_linear_backward_is_as_in_eager(self, device, name):
        linear = identity_with(LINEAR[name])
        self.assertLikeEager(device, lambda x, w: linear(x * w).sin())

    def test_pin_built_in_formulas_that_test_the_gradient(self, device):
        linear = identity_with(LINEAR["reversal"])
        self.assertLikeEager(
            device, lambda x, w: linear(x).xlogy(w).logcumsumexp(0).sin()
        )

    def test_pin_outside_the_graph_is_as_in_eager(self, device):
        outside = torch.compiler.disable(clipped)

        def fn(x, w):
            return outside(x * w).sin()

        with torch.compiler.config.patch(double_backward=True):
            actual = self.grads(device, torch.compile(fn, backend="aot_eager"))
        self.assertEqual(actual, self.grads(device, fn))


instantiate_device_type_tests(TestLinearity, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
