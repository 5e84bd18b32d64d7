# Owner(s): ["module: custom-operators"]

from custom_op_formula_utils import APIS, cube, FormulaTestCase, opaque, save_tensors

import torch
from torch._dynamo.test_case import run_tests
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.func import grad, jacrev, vjp, vmap
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils._pytree import tree_leaves


def total(fn):
    return lambda x: sum(t.sin().sum() for t in tree_leaves(fn(x)))


TRANSFORMS = {
    "grad": lambda fn: grad(total(fn)),
    "vjp": lambda fn: lambda x: vjp(total(fn), x)[1](x.sum()),
    "jacrev": jacrev,
    "per_sample": lambda fn: vmap(grad(total(fn))),
    "grad_of_vmap": lambda fn: grad(total(vmap(fn))),
    "second_order": lambda fn: jacrev(jacrev(fn)),
    "third_order": lambda fn: grad(total(grad(total(grad(total(fn)))))),
}


def sample(device):
    return torch.linspace(-1, 1, 6, device=device, dtype=torch.float64).view(3, 2)


class TestTransforms(FormulaTestCase):
    @parametrize("name", TRANSFORMS)
    @parametrize("api", APIS)
    def test_eager(self, device, name, api):
        transform, x = TRANSFORMS[name], sample(device)
        self.assertEqual(transform(self.define_cube(api))(x), transform(cube)(x))

    @parametrize("name", TRANSFORMS)
    def test_compiled_and_still_opaque(self, device, name):
        transform, x, op = TRANSFORMS[name], sample(device), self.define_cube()
        backend = AotEagerAndRecordGraphs()
        compiled = torch.compile(transform(op), backend=backend, fullgraph=True)
        self.assertEqual(compiled(x), transform(cube)(x))
        (graph,) = backend.fw_graphs
        self.assertEqual(len(graph.graph.find_nodes(op="call_function", target=op)), 1)

    @parametrize("name", ["grad", "per_sample", "second_order"])
    @parametrize("compiled", [False, True])
    def test_lists_defaults_and_keywords(self, device, name, compiled):
        def plain(xs, bias=None, *, scale=2.0):
            product = xs[0] * xs[1] * scale + (0 if bias is None else bias)
            return [product, xs[0] * 3], xs[0].argmax()

        def setup_context(ctx, inputs, keyword_only_inputs, output):
            ctx.save_for_backward(*inputs[0])
            ctx.scale = keyword_only_inputs["scale"]

        def backward(ctx, grads, _):
            (a, b), scaled = ctx.saved_tensors, grads[0] * ctx.scale
            bias = grads[0] if ctx.needs_input_grad[1] else None
            return [scaled * b + grads[1] * 3, scaled * a], bias

        def batched(info, dims, *args, **kwargs):
            return plain(*args, **kwargs), ([0, 0], None)

        op = self.define(
            "op(Tensor[] xs, Tensor? bias=None, *, float scale=2.) -> (Tensor[], Tensor)",
            opaque(plain),
        )
        self.register_autograd(op, backward, setup_context)
        torch.library.register_vmap(op, batched)

        def use(op):
            return lambda x: op([x, x.cos()])[0] + op([x, x], x.exp(), scale=3.0)[0]

        actual, x = TRANSFORMS[name](use(op)), sample(device)
        if compiled:
            actual = torch.compile(actual, backend="aot_eager", fullgraph=True)
        self.assertEqual(actual(x), TRANSFORMS[name](use(plain))(x))

    def test_outer_level_sees_what_setup_context_computes(self, device):
        op = self.define("op(Tensor x) -> Tensor", opaque(cube))
        self.register_autograd(
            op,
            lambda ctx, grad: grad * ctx.saved_tensors[0],
            lambda ctx, inputs, output: ctx.save_for_backward(3 * inputs[0] ** 2),
        )
        transform, x = TRANSFORMS["second_order"], sample(device)
        self.assertEqual(transform(op)(x), transform(cube)(x))

    def test_formula_calls_a_custom_op(self, device):
        op = self.define("op(Tensor x) -> Tensor", opaque(torch.exp))
        self.register_autograd(
            op, lambda ctx, grad: grad * op(*ctx.saved_tensors), save_tensors
        )
        transform, x = TRANSFORMS["third_order"], sample(device)
        self.assertEqual(transform(op)(x), transform(torch.exp)(x))

    def test_op_that_returns_a_view(self, device):
        op = self.define("op(Tensor(a) x) -> Tensor(a)", lambda x: x.t())
        self.register_autograd(op, lambda ctx, grad: grad.t())
        transform, x = TRANSFORMS["second_order"], sample(device)
        actual = transform(lambda x: op(x).sin())(x)
        self.assertEqual(actual, transform(lambda x: x.t().sin())(x))

    def test_no_grad_inside(self, device):
        def use(op):
            def fn(x):
                with torch.no_grad():
                    constant = op(x)
                return op(x) * constant

            return TRANSFORMS["second_order"](fn)(sample(device))

        self.assertEqual(use(self.define_cube()), use(cube))

    def test_backward_through_a_transform(self, device):
        def weight_grad(op):
            weight = sample(device).requires_grad_()
            inner = grad(total(lambda x: op(x * weight) + op(weight)))
            return torch.autograd.grad(inner(sample(device)).square().sum(), weight)

        self.assertEqual(weight_grad(self.define_cube()), weight_grad(cube))

    def test_no_formula_names_the_op(self, device):
        op = self.define("bare(Tensor x) -> Tensor", opaque(cube))
        with self.assertRaisesRegex(RuntimeError, "bare.*no autograd formula"):
            grad(total(op))(sample(device))


instantiate_device_type_tests(TestTransforms, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
