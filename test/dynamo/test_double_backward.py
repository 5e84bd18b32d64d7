# Owner(s): ["module: aotdispatch"]

import functools
import gc
import os
import weakref

from control_flow_utils import OPS, point

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.decorators import leaf_function
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.test_case import run_tests, TestCase
from torch.autograd.function import once_differentiable
from torch.compiler import config
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import parametrize
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint


# For a long run, set it to 1, and try other backends.
OP_STRIDE = int(os.getenv("DOUBLE_BACKWARD_OP_STRIDE", "25"))
OP_BACKEND = os.getenv("DOUBLE_BACKWARD_BACKEND", "aot_eager_decomp_partition")

effects = []


@torch.library.custom_op("double_backward::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    effects.append(x.sum().item())


note.register_fake(lambda x: None)
note.register_effect(torch.library.EffectType.ORDERED)


@torch.library.custom_op("double_backward::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda ctx, grad: grad)


def function(forward, backward):
    """Returns the apply() of a Function that saves its input and its result."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, result := forward(x))
            return result

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad)

    return lambda x: Custom.apply(x)


def without_grad(ctx, grad):
    with torch.no_grad():
        slope = ctx.saved_tensors[0].cos()
    return grad * slope


def noted(ctx, grad):
    note(grad)
    return grad


def with_no_grad(x):
    with torch.no_grad():
        scale = x.exp()
    return x.sin() * scale * x.detach()


def views(x):
    y = x.sin()
    return y[:2], y[1:], x[0], x.argmax()


rounded = function(torch.round, lambda ctx, grad: grad)
exp = function(torch.exp, lambda ctx, grad: grad * ctx.saved_tensors[1])
nested = function(torch.sin, lambda ctx, grad: grad * rounded(3 * ctx.saved_tensors[0]))
region = torch.compiler.nested_compile_region(lambda x: rounded(x) * x.sin())
constant_slope, logged = function(torch.sin, without_grad), function(torch.sin, noted)

FUNCTIONS = {
    "saved_result": lambda x: x.exp().tanh().softmax(0),
    "linear": lambda x: x * 3,
    "abs": lambda x: (x - 0.5).view(1, 3).abs(),
    "no_grad": with_no_grad,
    "views": views,
    "straight_through": lambda x: rounded(x * 3) ** 3,
    "function_saves_result": lambda x: exp(x) ** 2,
    "function_in_backward": lambda x: nested(x) ** 2,
    "no_grad_in_backward": lambda x: constant_slope(x) ** 2,
    "checkpoint": lambda x: checkpoint(nested, x.cos(), use_reentrant=False).sin(),
    "region": lambda x: region(region(x)),
    "effect": lambda x: (note(x), x.sin())[1],
    "effect_in_backward": lambda x: logged(x * 2).exp(),
    "dropout": lambda x: F.dropout(x.sin()) ** 3,
    "untagged_random_op": lambda x: noisy(x).sin(),
}


def derivative(y, x):
    parts = y if isinstance(y, tuple) else (y,)
    total = sum((part.sin() * (i + 1)).sum() for i, part in enumerate(parts))
    return torch.autograd.grad(total, x, create_graph=True)[0]


def penalize(forward, x, order=1):
    terms = [forward(x)]
    for _ in range(order):
        terms.append(derivative(terms[-1], x))
    sum(term.square().sum() for term in terms[1:]).backward()
    return terms, x.grad


class TestDoubleBackward(TestCase):
    def setUp(self):
        super().setUp()
        counters.clear()

    def point(self, device, *size):
        return torch.rand(size or 3, device=device, dtype=torch.double).requires_grad_()

    def assertLikeEager(self, job, backend="aot_eager", eager_backwards=0, **options):
        """job(compile) gives the same with and without torch.compile."""
        results = []
        compile = functools.partial(torch.compile, backend=backend, **options)
        for wrap in (lambda fn: fn), compile:
            torch.manual_seed(0)
            effects.clear()
            results.append((job(wrap), list(effects), torch.rand(1)))
        self.assertEqual(results[1], results[0])
        self.assertGreater(counters["stats"]["unique_graphs"], 1 - eager_backwards)
        eager = counters["aot_autograd"]["double_backward_eager"]
        self.assertEqual(eager, eager_backwards)

    @parametrize("name", FUNCTIONS)
    @parametrize("order", [1, 2])
    def test_function(self, device, name, order):
        def job(compile):
            results = penalize(compile(FUNCTIONS[name]), self.point(device), order)
            if name == "effect_in_backward":
                # Later, each order's copy of the node gets its own part of the gradient.
                del effects[1:]
            return results

        self.assertLikeEager(job, fullgraph=True)

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_training_with_varying_sizes(self, device, backend):
        def job(compile):
            layers = nn.Linear(2, 4), nn.SiLU(), nn.LayerNorm(4), nn.Linear(4, 1)
            model = nn.Sequential(*layers).to(device, torch.double)
            forward = compile(model)
            for rows in 3, 5, 6, 7:
                penalize(forward, self.point(device, rows, 2))
            return [p.grad for p in model.parameters()]

        self.assertLikeEager(job, backend)
        # The dynamic forward has a derivative of its own, which starts static too.
        self.assertEqual(counters["stats"]["unique_graphs"], 5)

    def test_float_that_varies(self, device):
        def job(compile):
            fn = compile(lambda x, scale: (x * scale).sin())
            scales = 0.5, 1.5, 2.5, 3.5
            return [
                penalize(functools.partial(fn, scale=s), self.point(device))
                for s in scales
            ]

        self.assertLikeEager(job)

    def test_only_the_gradients_asked_for(self, device):
        graphs = []

        def record(gm, inputs):
            graphs.append([node.target for node in gm.graph.nodes])
            return make_boxed_func(gm)

        backend = aot_autograd(fw_compiler=record)
        x, weight = self.point(device, 2, 3), self.point(device, 3, 3)
        derivative(torch.compile(torch.mm, backend=backend)(x, weight), x)
        self.assertEqual([g.count(torch.ops.aten.mm.default) for g in graphs], [1, 1])

    def test_input_that_is_computed_from_another(self, device):
        def job(compile):
            fn, x = compile(lambda a, b: (a * b).sin()), self.point(device)
            y = x.exp()
            return penalize(lambda x: fn(x, y), x, 2)

        self.assertLikeEager(job)

    def test_inductor_draws_the_numbers_of_its_forward(self, device):
        def fn(x):
            first = F.dropout(torch.ones_like(x))
            return first, torch.rand_like(x) * F.dropout(x) ** 3

        for _ in range(2):
            x = self.point(device, 256)
            y = torch.compile(fn)(x)[1]
            state = torch.get_rng_state()
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
            self.assertEqual((slope, bend), (3 * y / x, 6 * y / x**2))
            self.assertEqual(torch.get_rng_state(), state)
        self.assertEqual(counters["aot_autograd"]["double_backward_eager"], 0)

    def test_other_random_numbers_are_an_error(self, device):
        def shifting(gm, inputs):
            run = torch._dynamo.lookup_backend("aot_eager")(gm, inputs)
            skipped = counters["stats"]["unique_graphs"]
            return lambda *args: (torch.rand(skipped, device=device), run(*args))[1]

        x = self.point(device, 64)
        y = torch.compile(lambda x: F.dropout(x) ** 3, backend=shifting)(x)
        with self.assertRaisesRegex(RuntimeError, "random numbers cannot be drawn"):
            derivative(derivative(y, x), x)

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_running_statistics_are_updated_once(self, device, backend):
        def job(compile):
            model = nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()).to(device, torch.double)
            forward, x = compile(model), self.point(device, 5, 2)
            y = forward(x)
            forward(self.point(device, 5, 2))
            return penalize(lambda _: y, x), model.state_dict()

        self.assertLikeEager(job, backend)

    def test_state_that_is_read_and_written(self, device):
        def job(compile):
            norm = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
            model = nn.Sequential(norm, nn.Tanh()).to(device, torch.double)
            results = penalize(compile(model), self.point(device))
            return results, model.state_dict(), [p.grad for p in model.parameters()]

        with config.patch(double_backward=True):
            self.assertLikeEager(job)
        with self.assertRaisesRegex(RuntimeError, "modified.*config.double_backward"):
            job(functools.partial(torch.compile, backend="aot_eager"))

    @config.patch(double_backward=True)
    def test_mutated_input_that_requires_grad(self, device):
        def job(compile):
            def forward(x):
                y = x.sin()
                return compile(lambda y: y.mul_(3).sin())(y), y

            return penalize(forward, self.point(device), 2)

        self.assertLikeEager(job)

    def test_settings_of_the_forward(self, device):
        def job(compile):
            def forward(x):
                with sdpa_kernel(SDPBackend.MATH):
                    return compile(lambda x: F.scaled_dot_product_attention(x, x, x))(x)

            return penalize(forward, self.point(device, 1, 2, 4, 8))

        self.assertLikeEager(job)

    def test_autocast(self, device):
        def job(compile):
            def forward(x):
                with torch.autocast(torch.device(device).type, torch.bfloat16):
                    return compile(lambda x: (x @ x).float().sin())(x)

            x = torch.rand(3, 3, device=device, requires_grad=True)
            return [term.bfloat16() for term in penalize(forward, x)[0]]

        self.assertLikeEager(job)

    def test_subclass(self, device):
        def job(compile):
            x = TwoTensor(*(torch.rand(3, device=device) for _ in range(2)))
            grad = penalize(compile(lambda x: x.sin() * x), x.clone().requires_grad_())[
                1
            ]
            return grad.a, grad.b

        self.assertLikeEager(job)

    @parametrize("name", ["op", "once_differentiable"])
    def test_no_second_derivative_raises_as_in_eager(self, device, name):
        once = function(torch.sin, once_differentiable(lambda ctx, grad: grad * 2))
        fn = {"op": F.hardsigmoid, "once_differentiable": once}

        def job(compile):
            x = self.point(device, 2, 3)
            slope = derivative(compile(fn[name])(x), x)
            with self.assertRaises(RuntimeError) as caught:
                slope.sum().backward()
            return slope, type(caught.exception).__name__, str(caught.exception)[:40]

        self.assertLikeEager(job, eager_backwards=1)

    @parametrize("name", ["cond", "while_loop"])
    def test_control_flow_runs_eagerly(self, device, name):
        op, plain = (functools.partial(fn, lambda x: x.sin().exp()) for fn in OPS[name])
        compiled = torch.compile(op, backend="aot_eager", fullgraph=True)
        actual, expected = (penalize(fn, point(device)) for fn in (compiled, plain))
        self.assertEqual(actual, expected)
        self.assertEqual(counters["aot_autograd"]["double_backward_eager"], 1)

    def test_switch_that_first_draws_in_a_later_call(self, device):
        def fn(index, x):
            branches = [torch.sin, lambda x: x + torch.rand_like(x)]
            return torch._higher_order_ops.switch(index, branches, (x,)) ** 2

        compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
        x, first, second = self.point(device), torch.tensor(0), torch.tensor(1)
        compiled(first, x)
        y = compiled(second, x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        self.assertEqual(slope, 2 * y.sqrt())
        self.assertEqual(counters["aot_autograd"]["double_backward_eager"], 1)

    @parametrize("fate", ["dead", "overwritten"])
    def test_missing_input_raises_only_if_differentiated(self, device, fate):
        x, shift = self.point(device), torch.ones(3, device=device)
        fn = torch.compile(lambda x, shift: (x + shift).exp(), backend="aot_eager")
        y = fn(x * 1 if fate == "dead" else x, shift)
        if fate == "overwritten":
            shift.zero_()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        self.assertEqual(slope, y)
        # With another path to x, the engine must not prune the one that raises.
        with self.assertRaisesRegex(RuntimeError, "config.double_backward = True"):
            torch.autograd.grad((slope + x).sum(), x)

    def test_leaf_function_raises_only_if_differentiated(self, device):
        exp = leaf_function(lambda x: (x.exp(),))
        exp.register_fake(lambda x: (torch.empty_like(x),))
        x = self.point(device)
        y = torch.compile(lambda x: exp(x)[0], backend="aot_eager", fullgraph=True)(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        self.assertEqual(slope, y)
        with self.assertRaisesRegex(RuntimeError, "has an effect and a result"):
            torch.autograd.grad((slope + x).sum(), x)

    def test_inside_an_eager_checkpoint(self, device):
        def job(compile):
            block = compile(lambda x: x.exp().sin())
            forward = functools.partial(checkpoint, block, use_reentrant=False)
            return penalize(forward, self.point(device))

        self.assertLikeEager(job)

    def test_missing_input_behind_an_intermediate(self, device):
        x = self.point(device) * 2
        y = torch.compile(torch.exp, backend="aot_eager")(x * 1)
        with self.assertRaisesRegex(RuntimeError, "config.double_backward = True"):
            derivative(derivative(y, x) + x, x)

    @parametrize("keeps", [False, True])
    def test_inputs_are_kept_only_on_request_and_until_the_backward(
        self, device, keeps
    ):
        x = self.point(device) * 2
        ref = weakref.ref(x)
        with config.patch(double_backward=keeps):
            y = torch.compile(torch.exp, backend="aot_eager")(x)
        del x
        gc.collect()
        self.assertEqual(ref() is not None, keeps)
        y.sum().backward()
        self.assertIsNone(ref())
        self.assertEqual(counters["stats"]["unique_graphs"], 1)

    def test_result_that_gets_no_gradient(self, device):
        def job(compile):
            a, b = self.point(device), torch.zeros(3, device=device, requires_grad=True)
            y = compile(lambda a, b: a.sin() + b.sqrt())(a, b)
            slopes = torch.autograd.grad(y.sum(), (a, b), create_graph=True)
            slopes[0].sum().backward()
            return a.grad, b.grad is None or not b.grad.any()

        self.assertLikeEager(job)

    def test_gradgradcheck_of_ops(self, device):
        kind = torch.device(device).type
        ops = [
            op
            for op in op_db
            if op.supports_gradgrad
            and torch.double in op.supported_backward_dtypes(kind)
        ]
        # Dynamo cannot trace the gradcheck_wrapper of these.
        ops = [op for op in ops if not op.name.startswith("masked.")]
        checked = 0
        for op in ops[::OP_STRIDE]:
            samples = op.sample_inputs(device, torch.double, requires_grad=True)
            sample = next((s for s in samples if _is_small(s.input)), None)
            if sample is None:
                continue

            def fn(x, op=op, sample=sample):
                result = op.gradcheck_wrapper(
                    op.get_op(), x, *sample.args, **sample.kwargs
                )
                return sample.output_process_fn_grad(result)

            check = functools.partial(
                torch.autograd.gradgradcheck,
                inputs=sample.input,
                fast_mode=True,
                check_undefined_grad=False,
                raise_exception=False,
                nondet_tol=1e-9,
            )
            try:
                if not check(fn):
                    continue
            except RuntimeError:  # eager has no second derivative for this sample
                continue
            torch._dynamo.reset()
            counters.clear()
            with self.subTest(op.full_name), config.patch(double_backward=True):
                self.assertTrue(check(torch.compile(fn, backend=OP_BACKEND)))
                eager = counters["aot_autograd"]["double_backward_eager"]
                checked += counters["stats"]["unique_graphs"] > 1 and not eager
        # A view has no graph of its own, and some ops cannot be traced.
        self.assertGreater(checked, len(ops) // OP_STRIDE // 4)


def _is_small(x):
    return isinstance(x, torch.Tensor) and x.requires_grad and 1 < x.numel() < 200


instantiate_device_type_tests(TestDoubleBackward, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
