"""Whole models: checkpoints, autocast, compiled forwards, Triton kernels and devices."""

import contextlib
import functools
import threading
from unittest import mock

import triton
import triton.language as tl
from fake_gpu import tensor
from fake_inductor import FakeCudaTestCase

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)
from torch.utils.checkpoint import checkpoint


def autocast():
    with mock.patch("torch.cuda.is_available", return_value=True):
        return torch.autocast("cuda", torch.float16)


def block(x, norm, qkv, out):
    with autocast():
        y = F.linear(F.layer_norm(x, [64], norm), qkv).unflatten(-1, (3, 4, 16))
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        y = flash(*y.permute(2, 0, 3, 1, 4), 0.1, True)[0].transpose(1, 2).flatten(2)
        return x + F.dropout(F.gelu(F.linear(y, out)), 0.1)


@triton.jit
def twice(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n) * 2, offsets < n)


@triton.jit
def gradient_of_twice(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n) * 2, offsets < n)


def launch(kernel, x):
    out = torch.empty_like(x)
    kernel[(1,)](x, out, x.numel(), BLOCK=128)
    return out


@torch.library.triton_op("fake_cuda::twice", mutates_args=())
def twice_op(x: torch.Tensor) -> torch.Tensor:
    return launch(torch.library.wrap_triton(twice), x)


@torch.library.triton_op("fake_cuda::gradient_of_twice", mutates_args=())
def gradient_op(x: torch.Tensor) -> torch.Tensor:
    return launch(torch.library.wrap_triton(gradient_of_twice), x)


twice_op.register_autograd(lambda ctx, grad: gradient_op(grad))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(twice, x)

    @staticmethod
    def backward(ctx, grad):
        return launch(gradient_of_twice, grad)


@instantiate_parametrized_tests
class TestTraining(FakeCudaTestCase):
    def train(self, call, lengths=(20, 28, 36), accumulate=False):
        blocks = [(tensor(64), tensor(192, 64), tensor(64, 64)) for _ in range(4)]
        weights = [weight for weights in blocks for weight in weights]
        scale = tensor(grad=False)  # as GradScaler has it
        for length in lengths:
            for weight in () if accumulate else weights:
                weight.grad = None
            x = tensor(2, length, 64)
            for parameters in blocks:
                x = call(x, *parameters)
            with torch.compiler.compiled_autograd():
                (x.square().mean() * scale).backward()
            for weight in weights:
                grad = weight.grad
                self.assertEqual((grad.dtype, grad.device), (weight.dtype, x.device))
                self.assertEqual(grad.stride(), weight.stride())

    def test_autocast_with_loss_scaling(self):
        self.train(block)
        self.assertEqual(self.kernels.calls["mm"][0].dtype, torch.float16)
        self.assertCompiled(captures=2, graphs=2)

    def test_accumulation(self):
        self.train(block, lengths=(20, 20, 20), accumulate=True)
        self.assertCompiled(captures=2, graphs=2)

    @parametrize("reentrant", [False, True])
    def test_checkpoints(self, reentrant):
        options = {"use_reentrant": reentrant, "preserve_rng_state": False}
        self.train(functools.partial(checkpoint, block, **options))
        # Each graph is compiled for the first length, and once more for all others.
        self.assertCompiled(*((4, 4) if reentrant else (2, 6)))

    def test_compiled_checkpoint_with_dropout(self):
        def attend(x):
            flash = torch.ops.aten._scaled_dot_product_flash_attention
            return F.dropout(flash(x, x, x, 0.1)[0].sin()).sin()

        @torch.compile(backend="fake_inductor", fullgraph=True)
        def forward(x):
            return checkpoint(attend, x, use_reentrant=False)

        x = tensor(2, 2, 16, 16, dtype=torch.bfloat16)
        for _ in range(3):
            x.grad, loss = None, forward(x.cos()).cos().sum()
            with torch.compiler.compiled_autograd():
                loss.backward()
            self.assertEqual(x.grad.shape, x.shape)
        self.assertIn("bwd_rng_state_0", "".join(self.graphs))
        self.assertCompiled(captures=1, graphs=4)

    @parametrize("is_compiled", [False, True])
    @parametrize("kind", ["triton_op", "function"])
    def test_triton_kernel(self, kind, is_compiled):
        def forward(x):
            return (twice_op if kind == "triton_op" else Twice.apply)(x.sin())

        if is_compiled:
            forward = torch.compile(forward, backend="fake_inductor", fullgraph=True)
        with mock.patch.object(triton.JITFunction, "run") as eager_launch:
            loss = forward(tensor(100)).cos().sum()
            eager_launch.reset_mock()
            self.launches.clear()
            with torch.compiler.compiled_autograd():
                loss.backward()
        eager_launch.assert_not_called()
        names = [source.partition("(")[0] for source in self.launches]
        self.assertEqual([n for n in names if "twice" in n], ["def gradient_of_twice"])
        self.assertCompiled(captures=1, graphs=3 if is_compiled else 1)

    def test_hook_runs_on_the_calling_thread(self):
        threads = []
        for enabled in (False, True):
            y = tensor(4).sin()
            y.register_hook(lambda grad: threads.append(threading.current_thread()))
            with torch.compiler.compiled_autograd(enabled=enabled):
                y.cos().sum().backward()
        self.assertEqual([t is threading.main_thread() for t in threads], [False, True])
        self.assertCompiled(captures=1, graphs=2)

    @parametrize("has_hook", [False, True])
    def test_another_gpu(self, has_hook):
        x = tensor(4, device="cuda:1")
        y = x.sin()
        warns = contextlib.nullcontext()
        if has_hook:
            y.register_hook(lambda grad: grad * 2)
            warns = self.assertWarnsRegex(UserWarning, "cuda:1, not the current device")
        with (
            warns,
            torch.compiler.compiled_autograd(torch.compile(backend="aot_eager")),
        ):
            y.cos().sum().backward()
        self.assertEqual(x.grad.device, x.device)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], int(has_hook))
