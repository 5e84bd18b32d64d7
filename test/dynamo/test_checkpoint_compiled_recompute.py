# Owner(s): ["module: activation checkpointing"]

import contextlib
import gc

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


def pooled(x, weight, scale):
    return (x * weight[0] * scale).sin().sum(0) * weight[1]


def gated(x, weight, scale):
    return ((x @ weight).sin().mean(0) * x).mul(scale).cos()


# The length and the scale of each call
CALLS = {
    "length": [(4, 2), (5, 2), (4, 2)],
    "int": [(4, 2), (4, 3)],
    "float": [(4, 0.5), (4, 1.5)],
}


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def determinism(mode):
    get, put = torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    return setting(get, put, mode)


SETTINGS = {
    "threads": lambda: setting(
        torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1
    ),
    "dtype": lambda: setting(
        torch.get_default_dtype, torch.set_default_dtype, torch.double
    ),
    "determinism": lambda: determinism(0),
}


class TestCheckpointCompiledRecompute(TestCase):
    def check(
        self,
        block,
        calls,
        device,
        during_backward=contextlib.nullcontext,
        checkpointed=None,
    ):
        def run(fn):
            torch.manual_seed(0)
            weight = torch.randn(4, 4, device=device, requires_grad=True)
            loss = 0
            for i, (length, scale) in enumerate(calls):
                args = (
                    torch.randn(length, 4, device=device, requires_grad=True),
                    weight,
                    scale,
                )
                if checkpointed is None or i in checkpointed:
                    loss += checkpoint(fn, *args, use_reentrant=False).square().sum()
                else:
                    loss += fn(*args).square().sum()
            with during_backward():
                loss.backward()
            return weight.grad

        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(block, backend=counter, fullgraph=True)
        self.assertEqual(run(compiled), run(block))
        self.assertEqual(counter.frame_count, 2)

    @parametrize("change", ["length", "float"])
    def test_later_call_recompiles(self, device, change):
        self.check(gated, CALLS[change], device)

    @parametrize("change", CALLS)
    def test_pin_later_graph_saves_the_same_tensors(self, device, change):
        self.check(pooled, CALLS[change], device)

    def test_pin_later_call_with_another_int(self, device):
        self.check(gated, CALLS["int"], device)

    def test_call_outside_a_checkpoint_recompiles(self, device):
        self.check(gated, CALLS["length"], device, checkpointed={0})

    @parametrize("name", SETTINGS)
    def test_backward_under_another_setting(self, device, name):
        with determinism(1):
            self.check(pooled, CALLS["length"], device, SETTINGS[name])

    def test_pin_the_cache_is_reordered_again_afterwards(self, device):
        x = torch.ones(4, 4, device=device, requires_grad=True)
        checkpoint(
            torch.compile(gated, backend="aot_eager"), x, x, 2, use_reentrant=False
        ).sum().backward()
        gc.collect()

        def fn(t, flag):
            return t + 1 if flag else t - 1

        compiled = torch.compile(fn, backend="eager")
        compiled(x, True)
        compiled(x, False)
        entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(fn)
        self.assertEqual([e.compile_id.frame_compile_id for e in entries], [1, 0])


instantiate_device_type_tests(
    TestCheckpointCompiledRecompute, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
