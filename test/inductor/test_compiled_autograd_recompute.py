# Owner(s): ["module: compiled autograd"]

import contextlib
import types

import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd, config
from torch._dynamo.testing import CompileCounter
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states


def block(x):
    # For an input of ones, its gradient equals its output if the mask is the same.
    return F.dropout(x * 2)


class Replay:
    """Calls a function again with the random numbers that follow its own creation."""

    @torch.compiler.disable
    def __init__(self, fn, x):
        self.fn, self.x = fn, x
        self.cpu, self.devices = torch.get_rng_state(), get_device_states(x)

    def gradient(self, grad):
        x = self.x.detach().requires_grad_()
        torch.set_rng_state(self.cpu)
        set_device_states(*self.devices)
        with torch.enable_grad():
            y = self.fn(x)
        torch.autograd.backward(y, grad)
        return x.grad


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fn, x):
        ctx.replay = Replay(fn, x)
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.replay.gradient(grad)


def in_a_hook(fn, x):
    replay, y = Replay(fn, x), x.clone()
    y.register_hook(replay.gradient)
    return y + (fn(x) - x).detach()


def reentrant(fn, x):
    return checkpoint(fn, x, use_reentrant=True)


CHECKPOINTS = {
    "reentrant": reentrant,
    "nested": lambda fn, x: reentrant(lambda t: reentrant(fn, t), x),
    "hand_written": HandWritten.apply,
    "in_a_hook": in_a_hook,
}


class TestRecomputation(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def check(self, device, forward, backward=None):
        x = torch.ones(64, device=device, requires_grad=True)
        y = forward(x)
        if backward is None:
            with compiled_autograd._enable(torch.compile, dynamic=False):
                y.sum().backward()
        else:
            backward(y)
        self.assertEqual(x.grad, y.detach())

    @parametrize("kind", CHECKPOINTS)
    def test_eager_forward(self, device, kind):
        self.check(device, lambda x: CHECKPOINTS[kind](block, x))

    def test_nested_graph_breaks(self, device):
        with config.patch(nested_graph_breaks=True):
            self.check(device, lambda x: HandWritten.apply(block, x))

    @parametrize("kind", ["reentrant", "hand_written"])
    def test_backward_called_from_a_compiled_function(self, device, kind):
        with config.patch(compiled_autograd=True):
            backward = torch.compile(lambda y: y.sum().backward())
        self.check(device, lambda x: CHECKPOINTS[kind](block, x), backward)

    def test_pin_compiled_block_runs_through_its_own_backend(self, device):
        counter = CompileCounter()
        compiled = torch.compile(block, backend=counter)
        self.check(device, lambda x: reentrant(compiled, x))
        self.assertEqual(counter.frame_count, 2)  # without grad, then with it

    def test_formulas_that_break_do_not_share_a_recompile_limit(self, device):
        def backward(ctx, grad):
            grad = grad * 2
            torch._dynamo.graph_break()
            return grad

        def copy(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        x = y = torch.ones(1, device=device, requires_grad=True)
        for i in range(config.recompile_limit + 2):
            op = torch.library.custom_op(
                f"recompute_test::op{i}", copy, mutates_args=()
            )
            op.register_autograd(
                types.FunctionType(backward.__code__.replace(), globals())
            )
            y = op(y)
        with config.patch(fail_on_recompile_limit_hit=True, nested_graph_breaks=False):
            with compiled_autograd._enable(torch.compile(backend="eager")):
                y.backward()
        self.assertEqual(x.grad.item(), 2 ** (config.recompile_limit + 2))

    def test_pin_forward_compiled_along_with_the_backward(self, device):
        def train(x):
            y = HandWritten.apply(block, x)
            y.sum().backward()
            return y

        with config.patch(compiled_autograd=True):
            self.check(device, torch.compile(train), contextlib.nullcontext)


instantiate_device_type_tests(TestRecomputation, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
