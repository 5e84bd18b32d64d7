"""The models of training_speed.py. Each maker takes a depth, and gives a step's loss."""

import functools
from collections.abc import Callable
from typing import Any

import transformers

import torch
from torch import nn, Tensor


WIDTH = 8


@torch.library.custom_op("speed::gate", mutates_args=())
def gate(x: Tensor, weight: Tensor) -> Tensor:
    return x * weight


def _gate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    return gate(grad, weight), gate(grad, x)


gate.register_fake(lambda x, weight: torch.empty_like(x))
gate.register_autograd(
    _gate_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("speed::keep_", mutates_args=("last",))
def keep_(last: Tensor, grad: Tensor) -> None:
    last.copy_(grad)


class KeepGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, last: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, last)
        return x * weight

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        (grad,), (x, weight, last) = grads, ctx.saved_tensors
        keep_(last, grad)
        return grad * weight, grad * x, None


class Gate(nn.Module):
    last: Tensor

    def __init__(self, mutating: bool) -> None:
        super().__init__()
        self.mutating = mutating
        self.weight = nn.Parameter(1 + torch.randn(WIDTH, WIDTH) / 100)
        self.register_buffer("last", torch.zeros(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        if self.mutating:
            return KeepGrad.apply(x, self.weight, self.last)
        return gate(x, self.weight)


class Stack(nn.Module):
    x: Tensor

    def __init__(self, layer: Callable[[], nn.Module], depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(layer() for _ in range(depth)))
        self.register_buffer("x", torch.randn(WIDTH, WIDTH))

    def forward(self) -> Tensor:
        return self.layers(self.x).sum()


class GPT2(nn.Module):
    tokens: Tensor

    def __init__(self, reentrant: bool | None, depth: int) -> None:
        super().__init__()
        config = transformers.GPT2Config(
            vocab_size=256,
            n_embd=64,
            n_layer=depth,
            n_head=4,
            n_positions=64,
            bos_token_id=0,
            eos_token_id=0,
            use_cache=False,
        )
        self.body = transformers.GPT2LMHeadModel(config)
        if reentrant is not None:
            self.body.gradient_checkpointing_enable({"use_reentrant": reentrant})
        self.register_buffer("tokens", torch.randint(256, (4, 32)))

    def forward(self) -> Tensor:
        return self.body(input_ids=self.tokens, labels=self.tokens).loss


def _linear() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


# The one workload that is compiled with dynamic=True
DYNAMIC = "Linear layers, dynamic sizes"

# The maker and the usual depth of each
WORKLOADS: dict[str, tuple[Callable[[int], nn.Module], int]] = {
    "GPT-2": (functools.partial(GPT2, None), 2),
    "GPT-2, non-reentrant checkpoints": (functools.partial(GPT2, False), 2),
    "GPT-2, reentrant checkpoints": (functools.partial(GPT2, True), 2),
    "Linear layers": (functools.partial(Stack, _linear), 20),
    DYNAMIC: (functools.partial(Stack, _linear), 20),
    "Custom ops": (functools.partial(Stack, lambda: Gate(mutating=False)), 20),
    "Mutating custom ops": (functools.partial(Stack, lambda: Gate(mutating=True)), 20),
    "One layer": (functools.partial(Stack, _linear), 1),
}
