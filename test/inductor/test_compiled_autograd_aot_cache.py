# Owner(s): ["module: inductor"]

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from unittest import mock

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._functorch import aot_autograd
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import decompositions
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import fresh_cache
from torch.library import _scoped_library
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint


aten = torch.ops.aten
SCALE = 2


def scaled(x):
    return x * SCALE


@torch._dynamo.allow_in_graph
def scaled_in_graph(x):
    return x * SCALE


def with_scale(scale):
    return mock.patch.dict(globals(), SCALE=scale)


def with_backward(fn):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return fn(grad)

    return Function.apply


def with_hook(x, hook):
    y = x.sin()
    y.register_hook(hook)
    return y


def write_to_view(x):
    y = x.sin()
    y[1:].mul_(x[1:])
    y[0].copy_(x[1])
    return y


def blocks(x, reentrant):
    for _ in range(3):
        x = checkpoint(lambda x: x.sin() * x, x, use_reentrant=reentrant)
    return x


@torch.compiler.nested_compile_region
def region(x):
    return scaled(x.sin())


def with_regions(x):
    return region(region(x))


def compiled(fn):
    return torch.compile(fn, backend="aot_eager", fullgraph=True)


def cache_outcomes():
    counts = counters["aot_autograd"]
    return {k for k in ("hit", "miss", "bypass") if counts[f"autograd_cache_{k}"]}


# Its arguments are the device, the op's scale, and the file with the artifacts.
PROGRAM = """
import json, pathlib, sys, torch
from torch._dynamo.utils import counters

device, scale, artifacts = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
torch._inductor.config.fallback_by_default = True
if artifacts.exists():
    torch.compiler.load_cache_artifacts(artifacts.read_bytes())

@torch.library.custom_op("backward_cache::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x * scale

op.register_fake(torch.empty_like)
op.register_autograd(lambda ctx, grad: grad * scale)

def step(forward, compiled):
    x = torch.linspace(0, 1, 6, device=device).requires_grad_()
    loss = forward(x).sum()
    counters.clear()
    with torch.compiler.compiled_autograd(enabled=compiled, fallback=False):
        loss.backward()
    return x.grad

hits = []
for fn, compiled_forward, compiled_backward in (
    (lambda x: op(x), True, False),
    (lambda x: op(x), False, True),
    (lambda x: x.sin(), True, True),
    (lambda x: x.cos(), False, True),
):
    expected = step(fn, False)
    forward = torch.compile(fn) if compiled_forward else fn
    torch.testing.assert_close(step(forward, compiled_backward), expected)
    hits.append(counters["aot_autograd"]["autograd_cache_hit"])
artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
print(json.dumps(hits[1:]))
"""


class TestCompiledAutogradAOTCache(TestCase):
    def setUp(self):
        super().setUp()
        # Building C++ kernels would take most of the time.
        patch = torch._inductor.config.patch(fallback_by_default=True)
        self._inductor_test_stack.enter_context(patch)

    def outcome(self, device, fn, *, context=None, leaves=None, reset=True):
        """Compares the gradients with eager's, and says what the cache did."""
        if reset:
            torch._dynamo.reset()
        context = context or torch.compiler.compiled_autograd(fallback=False)
        grads = []
        for around in (contextlib.nullcontext(), context):
            x = torch.linspace(0, 1, 6, device=device).view(3, 2)
            xs = leaves(x) if leaves else [x.requires_grad_()]
            loss = fn(*xs).sum()
            counters.clear()
            with around:
                loss.backward()
            grads.append([x.grad for x in xs])
        self.assertEqual(grads[1], grads[0])
        return " ".join(sorted(cache_outcomes()))

    def outcomes_by_scale(self, device, fn):
        found = []
        for scale in (2, 3, 2):
            with with_scale(scale):
                found.append(self.outcome(device, fn))
        return found

    @contextlib.contextmanager
    def custom_op(self, kernel, backward=None, fake=torch.empty_like, **options):
        options = {"mutates_args": (), "schema": "(Tensor x) -> Tensor", **options}
        op = torch.library.custom_op("backward_cache::op", kernel, **options)
        try:
            op.register_fake(fake)
            if backward:
                op.register_autograd(backward)
            yield op
        finally:
            op._lib._destroy()

    @parametrize("case", ["formulas", "write_to_view", "reentrant", "nonreentrant"])
    def test_hit_without_tracing(self, device, case):
        fn = {
            "formulas": lambda x: torch.cat([x @ x.t(), x.softmax(0)], 1).relu(),
            "write_to_view": write_to_view,
            "reentrant": lambda x: blocks(x, True),
            "nonreentrant": lambda x: blocks(x, False),
        }[case]
        self.assertIn("miss", self.outcome(device, fn))
        with mock.patch.object(aot_autograd, "create_aot_state", None):
            self.assertEqual(self.outcome(device, fn), "hit")

    def test_enable(self, device):
        for expected in ("miss", "hit"):
            context = compiled_autograd._enable(torch.compile)
            self.assertEqual(self.outcome(device, torch.sin, context=context), expected)

    def test_hit_after_vmap_was_used_elsewhere(self, device):
        torch.vmap(torch.sin)(torch.ones(2, device=device))
        for expected in ("miss", "hit"):
            self.assertEqual(self.outcome(device, torch.sin), expected)

    def test_guards_on_the_size_of_a_saved_tensor(self, device):
        class GuardOnSize(CustomGraphPass):
            def __call__(self, graph):
                for node in graph.find_nodes(op="placeholder"):
                    if isinstance(x := node.meta["val"], torch.Tensor) and x.dim() == 1:
                        bool(x.shape[0] > 8)

            def uuid(self):
                return "guard on size"

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, data):
                ctx.save_for_backward(data)
                return x * data.sum()

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0].sum(), None

        def outcome(size):
            data = torch.ones(size, device=device)
            return self.outcome(device, lambda x: Scale.apply(x, data), reset=size == 4)

        with torch._inductor.config.patch(post_grad_custom_post_pass=GuardOnSize()):
            for expected in ("miss", "hit"):
                outcomes = list(map(outcome, (4, 5, 6, 7, 9, 10)))
                # The size has become dynamic by then.
                self.assertEqual(outcomes[3:], ["", expected, ""])

    @parametrize("case", ["hook", "function", "compiled_forward", "region"])
    def test_changed_python(self, device, case):
        fn = {
            "hook": lambda x: with_hook(x, scaled),
            "function": with_backward(scaled),
            "compiled_forward": compiled(lambda x: scaled(x.sin())),
            "region": compiled(with_regions),
        }[case]
        self.assertEqual(self.outcomes_by_scale(device, fn), ["miss", "miss", "hit"])

    def test_constant_of_a_compiled_forward(self, device):
        fn = compiled(lambda x: x * torch.tensor([SCALE, 5], device=device))
        self.assertEqual(self.outcomes_by_scale(device, fn)[2], "hit")

    def test_layout_that_a_compiled_forward_expects(self, device):
        def by_column(x):
            return x.clone(memory_format=torch.channels_last)

        def prologue_key(layout):
            torch._dynamo.reset()
            x = torch.ones(2, 2, 2, 2, device=device, requires_grad=True)
            forward = compiled(layout)(x).grad_fn._forward_cls
            return forward._bw_prologue_fn.cache_key

        self.assertEqual(prologue_key(torch.clone), prologue_key(torch.sin))
        self.assertNotEqual(prologue_key(torch.clone), prologue_key(by_column))

    def test_custom_op(self, device):
        def outcome(kernel, scale, fake=torch.empty_like):
            def backward(ctx, grad):
                return scaled(op(grad))

            with self.custom_op(kernel, backward, fake) as op, with_scale(scale):
                return self.outcome(device, lambda x: op(x).sin())

        def by_column(x):
            return (x + 1).t().contiguous().t()

        self.assertEqual(outcome(torch.sin, 2), "miss")
        with mock.patch.object(aot_autograd, "create_aot_state", None):
            self.assertEqual(outcome(torch.sin, 2), "hit")
            self.assertEqual(outcome(torch.cos, 2), "hit")
        self.assertEqual(outcome(torch.sin, 3), "miss")
        self.assertEqual(outcome(by_column, 2, by_column), "miss")

    def test_mutating_op(self, device):
        def outcome(mutates):
            def kernel(x):
                if mutates:
                    x.mul_(2)

            def backward(grad):
                grad = grad.clone()
                op(grad)
                return grad

            schema = f"(Tensor{'(a!)' if mutates else ''} x) -> ()"
            options = {"schema": schema, "mutates_args": ["x"] if mutates else []}
            with self.custom_op(kernel, fake=lambda x: None, **options) as op:
                return self.outcome(device, with_backward(backward))

        outcomes = list(map(outcome, (False, True, True)))
        self.assertEqual(outcomes, ["miss", "miss", "hit"])

    def test_composite_op(self, device):
        with _scoped_library("backward_cache", "FRAGMENT") as lib:
            lib.define("composite(Tensor x) -> Tensor")
            lib.impl("composite", scaled, "CompositeImplicitAutograd")
            fn = with_backward(lambda grad: torch.ops.backward_cache.composite(grad))
            outcomes = self.outcomes_by_scale(device, fn)
        self.assertEqual(outcomes, ["miss", "miss", "hit"])

    def test_gradients_in_one_buffer(self, device):
        def outcome(offset):
            def leaves(x):
                xs = [x.clone().requires_grad_() for _ in range(2)]
                buffer = torch.ones(18, device=device)
                xs[0].grad = buffer[:6].view(3, 2)
                buffer = buffer if offset else buffer.clone()
                xs[1].grad = buffer[offset:][:6].view(3, 2)
                return xs

            return self.outcome(device, lambda x, y: x * y.sin(), leaves=leaves)

        outcomes = list(map(outcome, (0, 6, 12, 6)))
        self.assertEqual(outcomes, ["miss", "miss", "miss", "hit"])

    @parametrize("how", ["decomposition", "py_impl", "library"])
    def test_replaced_builtin_op(self, device, how):
        def fn(x):
            return with_hook(x, torch.special.expit)

        op, key = aten.special_expit.default, "CompositeImplicitAutograd"
        self.assertEqual(self.outcome(device, fn), "miss")
        with contextlib.ExitStack() as stack:
            if how == "library":
                lib = stack.enter_context(_scoped_library("aten", "IMPL"))
                lib.impl(op, lambda x: x.sigmoid(), "Autograd")
            else:
                table = decompositions if how == "decomposition" else op.py_kernels
                key = op if how == "decomposition" else getattr(torch.DispatchKey, key)
                stack.enter_context(
                    mock.patch.dict(table, {key: lambda x: x.sigmoid()})
                )
                stack.callback(op._dispatch_cache.clear)
            self.assertEqual(self.outcome(device, fn), "bypass")

    @parametrize("case", ["allow_in_graph", "in_subgraph"])
    def test_pin_opaque_function_bypasses(self, device, case):
        def hook(grad):
            if case == "allow_in_graph":
                return scaled_in_graph(grad)
            return checkpoint(lambda x: scaled_in_graph(x), grad, use_reentrant=False)

        outcomes = self.outcomes_by_scale(device, lambda x: with_hook(x, hook))
        self.assertEqual(outcomes, ["bypass"] * 3)

    def test_pin_subclass_bypasses(self, device):
        def leaves(x):
            return [TwoTensor(x, x + 1).requires_grad_()]

        self.assertEqual(self.outcome(device, torch.sin, leaves=leaves), "bypass")

    @parametrize("is_custom_function", [False, True])
    def test_pin_node_of_an_extension_bypasses(self, device, is_custom_function):
        op = compiled_autograd.Op(
            "ExtensionBackward0", lambda x: scaled(x), is_custom_function
        )
        torch._dynamo.allow_in_graph(op)
        outcomes = self.outcomes_by_scale(device, with_backward(lambda grad: op(grad)))
        self.assertEqual(outcomes, ["bypass"] * 3)

    def test_artifacts_in_the_next_process(self, device):
        def hits(scale, path):
            with fresh_cache():
                command = [sys.executable, "-c", PROGRAM, device, str(scale), path]
                return json.loads(subprocess.check_output(command))

        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "artifacts")
            self.assertEqual(hits(2, path), [0, 0, 0])
            self.assertEqual(hits(3, path), [0, 1, 1])


instantiate_device_type_tests(
    TestCompiledAutogradAOTCache, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
