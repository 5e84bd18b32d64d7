# Owner(s): ["module: custom-operators"]

from custom_op_formula_utils import (
    APIS,
    cube,
    cube_derivative,
    FormulaTestCase,
    opaque,
    save_tensors,
)

import torch
from torch._dynamo.test_case import run_tests
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def pushforward(fn):
    return lambda x: jvp(fn, (x,), (x.cos(),))[1]


def with_duals(fn):
    def run(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos()))).tangent

    return run


TRANSFORMS = {
    "jvp": pushforward,
    "dual": with_duals,
    "jacfwd": jacfwd,
    "hessian": lambda fn: hessian(lambda x: fn(x).sin().sum()),
    "jvp_of_vmap": lambda fn: pushforward(vmap(fn)),
    "jvp_of_jvp": lambda fn: pushforward(pushforward(fn)),
    "reverse_over_forward": lambda fn: jacrev(jacfwd(fn)),
}


def sample(device):
    return torch.linspace(-1, 1, 6, device=device, dtype=torch.float64).view(3, 2)


class TestJvp(FormulaTestCase):
    def register_jvp(self, op, formula, setup_context=None):
        torch.library.register_jvp(
            op, formula, setup_context=setup_context, lib=self.library
        )

    def define_cube_with_jvp(self, api="custom_op"):
        op = self.define_cube(api)
        self.register_jvp(op, cube_derivative)
        return op

    @parametrize("name", TRANSFORMS)
    @parametrize("api", APIS)
    def test_eager(self, device, name, api):
        transform, x = TRANSFORMS[name], sample(device)
        op = self.define_cube_with_jvp(api)
        self.assertEqual(transform(op)(x), transform(cube)(x))

    @parametrize("name", TRANSFORMS)
    def test_compiled_and_still_opaque(self, device, name):
        transform, x, op = TRANSFORMS[name], sample(device), self.define_cube_with_jvp()
        backend = AotEagerAndRecordGraphs()
        fn = transform(lambda x: op(x).sin())
        compiled = torch.compile(fn, backend=backend, fullgraph=True)
        self.assertEqual(compiled(x), transform(lambda x: cube(x).sin())(x))
        (graph,) = backend.fw_graphs
        self.assertTrue(graph.graph.find_nodes(op="call_function", target=op))

    @parametrize("name", ["jvp", "dual"])
    def test_graph_that_opens_the_level_itself(self, device, name):
        transform, x, op = TRANSFORMS[name], sample(device), self.define_cube_with_jvp()
        compiled = torch.compile(transform(op), backend="eager", fullgraph=True)
        self.assertEqual(compiled(x), transform(cube)(x))

    @parametrize("dtype", [torch.float64, torch.complex128])
    def test_gradcheck(self, device, dtype):
        op = self.define("op(Tensor x) -> Tensor", opaque(cube))
        self.register_autograd(
            op, lambda ctx, g: cube_derivative(ctx, g.conj()).conj(), save_tensors
        )
        self.register_jvp(op, cube_derivative)
        x = torch.randn(3, device=device, dtype=dtype, requires_grad=True)
        self.assertTrue(
            gradcheck(op, x, check_forward_ad=True, check_batched_forward_grad=True)
        )
        self.assertTrue(gradgradcheck(op, x, check_fwd_over_rev=True))

    def test_formula_calls_its_own_op(self, device):
        op = self.define("op(Tensor x) -> Tensor", opaque(torch.exp))
        self.register_jvp(op, lambda ctx, t: t * op(*ctx.saved_tensors), save_tensors)
        transform, x = TRANSFORMS["jvp_of_jvp"], sample(device)
        self.assertEqual(transform(op)(x), transform(torch.exp)(x))

    def test_input_kept_as_an_attribute(self, device):
        op = self.define("op(Tensor x) -> Tensor", opaque(cube))
        self.register_jvp(
            op,
            lambda ctx, t: 3 * t * ctx.x**2,
            lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
        )
        transform, x = TRANSFORMS["jvp_of_jvp"], sample(device)
        self.assertEqual(transform(op)(x), transform(cube)(x))

    @parametrize("name", ["jvp", "dual", "jvp_of_jvp"])
    def test_lists_defaults_and_keywords(self, device, name):
        def plain(xs, bias=None, *, scale=2.0):
            product = xs[0] * xs[1] * scale + (0 if bias is None else bias)
            return [product, xs[0] * 3], xs[0].argmax(), 7

        def setup_context(ctx, inputs, keyword_only_inputs, output):
            ctx.save_for_forward(*inputs[0])
            ctx.scale = keyword_only_inputs["scale"]

        def formula(ctx, ts, bias):
            a, b = ctx.saved_tensors
            product = (ts[0] * b + a * ts[1]) * ctx.scale
            return [product if bias is None else product + bias, ts[0] * 3], None, None

        op = self.define(
            "op(Tensor[] xs, Tensor? bias=None, *, float scale=2.) -> (Tensor[], Tensor, int)",
            opaque(plain),
        )
        self.register_jvp(op, formula, setup_context)

        def use(op):
            def fn(x):
                first = op([x, torch.full_like(x, 2)])[0]
                return sum(first + op([x, x], x.exp(), scale=3.0)[0])

            return TRANSFORMS[name](fn)(sample(device))

        self.assertEqual(use(op), use(plain))

    @parametrize("api", APIS)
    @parametrize("own_setup", [False, True])
    def test_jvp_registered_first(self, device, api, own_setup):
        def save_square(ctx, inputs, output):
            save_tensors(ctx, [inputs[0] ** 2], output)

        op, x = self.define("op(Tensor x) -> Tensor", opaque(cube), api), sample(device)
        self.register_jvp(op, cube_derivative, save_tensors)
        if own_setup:
            self.register_autograd(
                op, lambda ctx, g: 3 * g * ctx.saved_tensors[0], save_square
            )
        else:
            self.register_autograd(op, cube_derivative)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x.requires_grad_(), torch.ones_like(x))
            y, tangent = forward_ad.unpack_dual(op(dual))
        self.assertEqual(tangent, 3 * x**2)
        self.assertEqual(torch.autograd.grad(y.sum(), x), (3 * x**2,))

    def test_formula_goes_with_its_library(self, device):
        op, x = self.define_cube("library"), sample(device)
        with torch.library._scoped_library(self.library.ns, "FRAGMENT") as library:
            torch.library.register_jvp(op, cube_derivative, lib=library)
            self.assertEqual(pushforward(op)(x), pushforward(cube)(x))
        with self.assertRaisesRegex(NotImplementedError, "register_jvp"):
            pushforward(op)(x)
        self.assertEqual(jacrev(op)(x), jacrev(cube)(x))

    @parametrize("name", ["jvp", "dual"])
    def test_tangent_passed_through_is_not_shared(self, device, name):
        op = self.define("op(Tensor x) -> Tensor", opaque(torch.clone))
        self.register_jvp(op, lambda ctx, t: t)

        def use(op):
            return TRANSFORMS[name](lambda x: op(x).mul_(3) + x)(sample(device))

        self.assertEqual(use(op), use(torch.clone))

    def test_formula_returns_none(self, device):
        op = self.define("op(Tensor x) -> Tensor", opaque(torch.round))
        self.register_jvp(op, lambda ctx, t: None)
        x = sample(device)
        self.assertEqual(pushforward(lambda x: op(x) + x)(x), x.cos())

    @parametrize("name", ["jvp", "dual"])
    def test_pin_view_needs_no_formula(self, device, name):
        op = self.define("op(Tensor(a) x) -> Tensor(a)", lambda x: x.t())
        transform, x = TRANSFORMS[name], sample(device)
        self.assertEqual(transform(op)(x), transform(torch.t)(x))

    @parametrize("name", ["jvp", "dual"])
    def test_view_with_a_formula(self, device, name):
        op = self.define("op(Tensor(a) x) -> Tensor(a)", lambda x: x.t())
        self.register_jvp(op, lambda ctx, t: t.t())
        transform, x = TRANSFORMS[name], sample(device)
        self.assertEqual(transform(op)(x), transform(torch.t)(x))

    @parametrize("name", ["jvp", "dual", "jacfwd", "hessian"])
    @parametrize("api", APIS)
    def test_no_formula_names_the_op(self, device, name, api):
        with self.assertRaisesRegex(NotImplementedError, "cube.*register_jvp"):
            TRANSFORMS[name](self.define_cube(api))(sample(device))

    def test_no_formula_when_compiled(self, device):
        fn = pushforward(self.define_cube())
        with self.assertRaisesRegex(RuntimeError, "cube.*register_jvp"):
            torch.compile(fn, backend="aot_eager", fullgraph=True)(sample(device))

    @parametrize("name", ["jvp", "dual"])
    def test_pin_no_formula_needed_where_no_tangent_passes(self, device, name):
        constant, log = self.define_cube(), []
        index = self.define("index(Tensor x) -> Tensor[]", lambda x: [x.argmax()])
        record = self.define("record(Tensor x) -> ()", lambda x: log.append(x.shape))
        marked = self.define("marked(Tensor x) -> Tensor", opaque(cube))
        self.register_autograd(
            marked,
            lambda ctx, grad: None,
            lambda ctx, inputs, output: ctx.mark_non_differentiable(output),
        )

        def fn(x):
            record(x)
            return x * constant(x.detach()) * index(x)[0] * marked(x)

        x = sample(device)
        self.assertEqual(TRANSFORMS[name](fn)(x), x.cos() * x**6 * 5)
        self.assertEqual(log, [x.shape])

    def test_tangents_that_no_formula_can_take(self, device):
        holes = self.define("holes(Tensor?[] xs) -> Tensor", lambda xs: xs[0].clone())
        self.register_jvp(holes, lambda ctx, ts: ts[0])
        out = self.define(
            "out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)",
            lambda x, *, out: out.copy_(x),
            tags=(torch.Tag.out,),
        )
        x = sample(device)
        with self.assertRaisesRegex(NotImplementedError, "holes.*'xs'.*holds None"):
            pushforward(lambda x: holes([x, None]))(x)
        with self.assertRaisesRegex(NotImplementedError, "out= function"):
            pushforward(lambda x: out(x, out=torch.empty_like(x)))(x)

    def test_transform_inside_the_formula_is_explained(self, device):
        op, x = self.define_cube(), sample(device)
        self.register_jvp(op, lambda ctx, t: jvp(cube, ctx.saved_tensors, (t,))[1])
        with self.assertRaises(RuntimeError) as raised:
            pushforward(op)(x)
        self.assertRegex(raised.exception.__notes__[0], "cube.*cannot call a transform")
        self.assertEqual(pushforward(torch.sin)(x), x.cos() ** 2)

    def test_wrong_number_of_tangents(self, device):
        op = self.define("op(Tensor x) -> (Tensor, Tensor)", lambda x: (x * 2, x * 3))
        self.register_jvp(op, lambda ctx, t: t * 2)
        with self.assertRaisesRegex(RuntimeError, "op.default returned 1 .* return 2"):
            pushforward(op)(sample(device))

    def test_refused_registrations(self, device):
        op = self.define("op(Tensor(a!) x) -> ()", lambda x: None)
        with self.assertRaisesRegex(RuntimeError, "non-functional operator"):
            self.register_jvp(op, lambda ctx, t: t)
        with self.assertRaisesRegex(RuntimeError, "would replace its autograd kernel"):
            torch.library.register_jvp("aten::sin", lambda ctx, t: t)
        self.assertEqual(grad(torch.sin)(torch.zeros((), device=device)), 1)


instantiate_device_type_tests(TestJvp, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
