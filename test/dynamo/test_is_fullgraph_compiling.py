# Owner(s): ["module: dynamo"]

import copy
import io
import os
import subprocess
import sys
import tempfile
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


def mark(x):
    return x + int(torch.compiler.is_fullgraph_compiling())


def break_unless_fullgraph(x):
    if not torch.compiler.is_fullgraph_compiling():
        torch._dynamo.graph_break()
    return mark(x)


def break_in_a_loop(x):
    for _ in range(2):
        x = break_unless_fullgraph(x * 0)
    return x


def in_cond(x):
    return torch.cond(x.sum() == 0, mark, torch.neg, (x,))


def in_checkpoint(x):
    return checkpoint(mark, x, use_reentrant=False)


@torch.compiler.allow_in_graph
def opaque_mark(x):
    return mark(x)


def in_allow_in_graph(x):
    return opaque_mark(x)


class MarkedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return mark(grad * 0)


class Marker(torch.nn.Module):
    def forward(self, x):
        return mark(x)


def fresh(fn):
    return types.FunctionType(fn.__code__.replace(), globals(), closure=fn.__closure__)


def both_modes(fn, backend="eager"):
    return {m: torch.compile(fn, backend=backend, fullgraph=m) for m in (False, True)}


either_first = parametrize("first", [False, True])

# The formula is hidden from Dynamo, so both modes give AOTAutograd the same graph.
CACHED_PROGRAM = """
import sys, torch
from torch._dynamo.utils import counters

library = torch.library.Library("probe", "DEF")
library.define("mark(Tensor x) -> Tensor")
library.impl(
    "mark",
    lambda x: x + int(torch.compiler.is_fullgraph_compiling()),
    "CompositeImplicitAutograd",
)
hidden = lambda x: torch.ops.probe.mark(x)
visible = lambda x: x + 2 * int(torch.compiler.is_fullgraph_compiling())
x = torch.zeros(1, device=sys.argv[1])
for mode in map(int, sys.argv[2]):
    print(*(int(torch.compile(f, fullgraph=bool(mode))(x)) for f in (hidden, visible)))
print(counters["aot_autograd"]["autograd_cache_hit"], "hits")
"""


class TestIsFullgraphCompiling(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def alternate(self, device, wrappers, first):
        for mode in (first, not first) * 2:
            result = wrappers[mode](torch.zeros(1, device=device))
            self.assertEqual(result.item(), int(mode))

    def test_false_outside_a_compile(self, device):
        x = torch.zeros(1, device=device)
        self.assertIs(torch._dynamo.is_fullgraph_compiling(), False)
        self.assertEqual(make_fx(mark)(x)(x), x)

    @either_first
    @parametrize(
        "fn", [mark, in_cond, in_checkpoint, in_allow_in_graph], lambda fn: fn.__name__
    )
    def test_one_compile_for_each_mode(self, device, fn, first):
        counter = CompileCounterWithBackend("aot_eager")
        self.alternate(device, both_modes(fresh(fn), counter), first)
        self.assertEqual(counter.frame_count, 2)

    @either_first
    @parametrize("fn", [break_unless_fullgraph, break_in_a_loop], lambda f: f.__name__)
    def test_graph_break_in_one_mode(self, device, fn, first):
        self.alternate(device, both_modes(fresh(fn)), first)

    def test_only_frames_that_ask_recompile(self, device):
        fn, counter = fresh(lambda x, ask: mark(x) if ask else x * 2), CompileCounter()
        for ask, total in ((False, 1), (True, 3)):
            for wrapper in both_modes(fn, counter).values():
                wrapper(torch.zeros(1, device=device), ask)
            self.assertEqual(counter.frame_count, total)

    def test_frame_without_ops(self, device):
        seen = []
        fn = fresh(lambda: seen.append(torch.compiler.is_fullgraph_compiling()))
        for wrapper in [*both_modes(fn).values()] * 2:
            wrapper()
        self.assertEqual(seen, [False, True] * 2)

    def test_backward_of_a_function(self, device):
        fn = fresh(lambda x: MarkedGradient.apply(x))
        for mode, wrapper in both_modes(fn, "aot_eager").items():
            x = torch.ones(1, device=device, requires_grad=True)
            wrapper(x).backward()
            self.assertEqual(x.grad.item(), int(mode))

    @either_first
    def test_copies_of_a_compiled_module(self, device, first):
        self.alternate(device, copy.deepcopy(both_modes(Marker())), first)

    def test_recompile_reason(self, device):
        wrappers, x = both_modes(fresh(mark)), torch.zeros(1, device=device)
        wrappers[False](x)
        with torch._dynamo.config.patch(error_on_recompile=True):
            with self.assertRaisesRegex(
                torch._dynamo.exc.RecompileError,
                r"fullgraph == False  # the frame calls is_fullgraph_compiling\(\)",
            ):
                wrappers[True](x)

    def test_error_on_graph_break_changes_nothing(self, device):
        with torch._dynamo.error_on_graph_break(True):
            self.alternate(device, both_modes(fresh(mark)), False)

    @parametrize(
        "stance", [{"force_backend": "aot_eager"}, {"stance": "aot_eager_then_compile"}]
    )
    def test_stance_that_replaces_the_callback(self, device, stance):
        with torch.compiler.set_stance(**stance):
            self.alternate(device, both_modes(fresh(mark)), True)

    def test_threads_in_both_modes(self, device):
        x = torch.zeros(1, device=device)
        with ThreadPoolExecutor(2) as pool:
            answers = pool.map(
                lambda wrapper: {wrapper(x).item() for _ in range(500)},
                both_modes(fresh(mark)).values(),
            )
            self.assertEqual(list(answers), [{0}, {1}])

    @parametrize("strict", [False, True])
    def test_export(self, device, strict):
        x = torch.zeros(1, device=device)
        program = torch.export.export(Marker(), (x,), strict=strict)
        self.assertEqual(program.module()(x), x + 1)

    def test_saved_artifact(self, device):
        x = torch.zeros(1, device=device)
        with torch._dynamo.config.patch(enable_aot_compile=True):
            wrapper = torch.compile(mark, fullgraph=True, backend="aot_eager")
            with tempfile.NamedTemporaryFile() as file:
                wrapper.aot_compile(((x,), {})).save_compiled_function(file.name)
                with open(file.name, "rb") as saved:
                    data = io.BytesIO(saved.read())
            torch._dynamo.reset()
            self.assertEqual(torch.compiler.load_compiled_function(data)(x), x + 1)

    def test_processes_that_share_a_cache(self, device):
        env = {**os.environ, "TORCH_COMPILE_CACHE_KEY_TAG": uuid.uuid4().hex}
        outputs = [
            subprocess.check_output(
                [sys.executable, "-c", CACHED_PROGRAM, device, modes],
                env=env,
                text=True,
            ).splitlines()
            for modes in ("1", "101")
        ]
        self.assertEqual(outputs[0], ["1 2", "0 hits"])
        self.assertEqual(outputs[1], ["1 2", "0 0", "1 2", "1 hits"])


instantiate_device_type_tests(
    TestIsFullgraphCompiling, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
