# Owner(s): ["module: dynamo"]

import copy
import types

import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.exc import FailOnRecompileLimitHit, Unsupported
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def double(x):
    return x * 2


def straight_break(x):
    x = double(x)
    torch._dynamo.graph_break()
    return x + 1


def loop_break(x):
    for _ in range(2):
        x = double(x)
        torch._dynamo.graph_break()
    return x


def fresh(fn):
    """A copy of fn whose code no wrapper has seen."""
    return types.FunctionType(fn.__code__.replace(), globals(), closure=fn.__closure__)


def lenient(fn, backend="eager"):
    return torch.compile(fn, backend=backend)


def strict(fn, backend="eager"):
    return torch.compile(fn, backend=backend, fullgraph=True)


every_break = parametrize("fn", [straight_break, loop_break], lambda fn: fn.__name__)
either_order = parametrize("wrapped_first", [False, True])


class TestFullgraphCache(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    @every_break
    @either_order
    def test_raises_after_a_lenient_run(self, device, fn, wrapped_first):
        fn, x = fresh(fn), torch.ones(2, device=device)
        early = strict(fn) if wrapped_first else None
        lenient(fn)(x)
        with self.assertRaisesRegex(Unsupported, "(?s)graph_break.*worked by luck"):
            (early or strict(fn))(x)
        self.assertEqual(lenient(fn)(x), fn(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            self.assertEqual(lenient(fn)(x), fn(x))

    @parametrize("decorated", [False, True])
    def test_module_and_its_copy(self, device, decorated):
        class Module(torch.nn.Module):
            def forward(self, x):
                for _ in range(2):
                    x = double(x)
                    torch._dynamo.graph_break()
                return x

        Module.forward = fresh(Module.forward)
        if decorated:
            Module.forward = torch.no_grad()(Module.forward)
        module, x = Module(), torch.ones(2, device=device)
        lenient(module)(x)
        for wrapper in (strict(module), copy.deepcopy(strict(module))):
            with self.assertRaisesRegex(Unsupported, "graph_break"):
                wrapper(x)

    @either_order
    def test_frame_that_had_no_ops(self, device, wrapped_first):
        fn, counter = fresh(lambda x, on: double(x) if on else x), CompileCounter()
        x = torch.ones(2, device=device)
        early = strict(fn, counter) if wrapped_first else None
        lenient(fn, counter)(x, False)
        self.assertIs((early or strict(fn, counter))(x, False), x)

    @either_order
    def test_frame_that_hit_the_recompile_limit(self, device, wrapped_first):
        fn, counter = fresh(lambda x, text: x + len(text)), CompileCounter()
        x = torch.ones(2, device=device)
        early = strict(fn, counter) if wrapped_first else None
        with torch._dynamo.config.patch(recompile_limit=1):
            for text in ("a", "bb"):
                lenient(fn, counter)(x, text)
            with self.assertRaises(FailOnRecompileLimitHit):
                (early or strict(fn, counter))(x, "ccc")
            attempts = counters["frames"]["total"]
            for text in ("a", "dddd", "eeeee"):
                self.assertEqual(lenient(fn, counter)(x, text), x + len(text))
        self.assertEqual(counters["frames"]["total"], attempts)
        self.assertEqual(counter.frame_count, 1)

    def test_pin_one_graph_is_shared_by_both_modes(self, device):
        fn, counter = fresh(double), CompileCounter()
        for wrap in (lenient, strict, lenient):
            wrap(fn, counter)(torch.ones(2, device=device))
        self.assertEqual(counter.frame_count, 1)

    def test_pin_skipped_frame_has_no_guard_to_check(self, device):
        fn = fresh(loop_break)
        strict(fresh(double))(torch.ones(2, device=device))
        lenient(fn)(torch.ones(2, device=device))
        self.assertEqual(_debug_get_cache_entry_list(fn.__code__), [])


instantiate_device_type_tests(TestFullgraphCache, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
