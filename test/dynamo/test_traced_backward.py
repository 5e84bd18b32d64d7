# Owner(s): ["module: dynamo"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.autograd.function import once_differentiable
from torch.func import grad, jacrev, vmap
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def function(forward, backward):
    """backward(grad, x, y) is given the forward's input and its result."""

    class Custom(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return forward(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs, output)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad, *ctx.saved_tensors)

    return lambda x: Custom.apply(x)


def without_grad(ctx, grad, x, y):
    with torch.no_grad():
        return grad * x.cos()


cos = function(torch.cos, lambda ctx, grad, x, y: -grad * x.sin())
FUNCTIONS = {
    "input": cos,
    "result": function(torch.exp, lambda ctx, grad, x, y: grad * y),
    "surrogate": function(torch.round, lambda ctx, grad, x, y: grad * x.cos()),
}
USING_GRAD_MODE = {
    "applies": function(torch.sin, lambda ctx, grad, x, y: grad * cos(x)),
    "sets": function(torch.sin, without_grad),
}


def energy_of(fn):
    return lambda x: (fn(x * 3) ** 3 + x.sin()).sum()


def second(slope, x):
    return torch.autograd.grad(slope.square().sum(), x)[0]


def create_graph(compile, energy, x):
    (slope,) = torch.autograd.grad(compile(energy)(x), x, create_graph=True)
    return slope, lambda: second(slope, x)


def backward_of_grad(compile, energy, x):
    slope = compile(grad(energy))(x)
    return slope, lambda: second(slope, x)


def backward_of_jacrev(compile, energy, x):
    slope = compile(jacrev(energy))(x)
    return slope, lambda: second(slope, x)


def backward_of_vmap(compile, energy, x):
    slope = compile(vmap(grad(energy)))(x)
    return slope, lambda: second(slope, x)


def grad_of_grad(compile, energy, x):
    bend = compile(grad(lambda x: grad(energy)(x).square().sum()))
    return compile(grad(energy))(x.detach()), lambda: bend(x.detach())


WAYS = [
    (create_graph, "eager"),
    (backward_of_grad, "eager"),
    (backward_of_grad, "aot_eager"),
    (backward_of_jacrev, "aot_eager"),
    (backward_of_vmap, "aot_eager"),
    (grad_of_grad, "aot_eager"),
]
each_way = parametrize("way, backend", WAYS, lambda way, name: f"{way.__name__}_{name}")


class TestTracedBackward(TestCase):
    def both(self, device, way, backend, fn):
        """Checks the first derivative, and returns two thunks for the second."""

        def compile(fn):
            return torch.compile(fn, backend=backend, fullgraph=True)

        x = torch.rand(3, device=device, dtype=torch.double, requires_grad=True)
        ours, eager = (way(c, energy_of(fn), x) for c in (compile, lambda fn: fn))
        self.assertEqual(ours[0], eager[0])
        return ours[1], eager[1]

    @parametrize("name", FUNCTIONS)
    @each_way
    def test_second_derivative(self, device, name, way, backend):
        ours, eager = self.both(device, way, backend, FUNCTIONS[name])
        self.assertEqual(ours(), eager())

    @parametrize("name", USING_GRAD_MODE)
    @each_way
    def test_raises_only_if_differentiated(self, device, name, way, backend):
        ours, _ = self.both(device, way, backend, USING_GRAD_MODE[name])
        with self.assertRaisesRegex(RuntimeError, "Cannot differentiate the backward"):
            ours()

    def test_once_differentiable(self, device):
        once = once_differentiable(lambda ctx, grad, x, y: grad * x.cos())
        ours, _ = self.both(device, create_graph, "eager", function(torch.sin, once))
        with self.assertRaisesRegex(RuntimeError, "it is once_differentiable"):
            ours()

    def test_grad_mode_stays_off_under_compiled_autograd(self, device):
        x = torch.rand(3, device=device, requires_grad=True)
        energy = energy_of(lambda x: cos(x.sin()))
        loss = torch.compile(energy, backend="eager", fullgraph=True)(x)
        with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
            (slope,) = torch.autograd.grad(loss, x)
        self.assertEqual(slope, grad(energy)(x))
        self.assertFalse(slope.requires_grad)

    def test_pin_disabled_function_is_as_in_eager(self, device):
        energy = energy_of(torch.compiler.disable(USING_GRAD_MODE["applies"]))
        x = torch.rand(3, device=device, requires_grad=True)
        compiled = torch.compile(grad(energy), backend="aot_eager")
        self.assertEqual(second(compiled(x), x), second(grad(energy)(x), x))


instantiate_device_type_tests(TestTracedBackward, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
