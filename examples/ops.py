"""A custom op whose backward calls a mutating op, as scaled low-precision training has."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("demo::record_peak_", mutates_args=["history"])
def record_peak_(history: Tensor, values: Tensor) -> None:
    history.copy_(history.roll(1))
    history[0] = values.abs().max()


@torch.library.custom_op("demo::soft_cap", mutates_args=[])
def soft_cap(logits: Tensor, history: Tensor, cap: float) -> Tensor:
    """Keeps logits within the cap. Its backward notes the gradient's peak in history."""
    return cap * torch.tanh(logits / cap)


@soft_cap.register_fake
def _(logits: Tensor, history: Tensor, cap: float) -> Tensor:
    return torch.empty_like(logits)


def _setup(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    _, ctx.history, ctx.cap = inputs
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (output,) = ctx.saved_tensors
    record_peak_(ctx.history, grad)
    return grad * (1 - (output / ctx.cap).square()), None, None


soft_cap.register_autograd(_backward, setup_context=_setup)
