"""The language models of step_speed.py, and the batches that they train on."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

import torch
from torch import nn, Tensor


BATCH_SIZE = 4


def llama(depth: int, reentrant: bool | None = None) -> LlamaForCausalLM:
    """It is narrow, so that even a deep one has a short step."""
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = LlamaForCausalLM(config)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def large_llama() -> nn.Module:
    """With about a billion parameters, it keeps a GPU busy."""
    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    return LlamaForCausalLM(config).bfloat16()


def llama_with_graph_breaks(depth: int) -> LlamaForCausalLM:
    """Each layer logs a statistic, in code that is not compiled."""
    peaks: dict[nn.Module, float] = {}

    @torch.compiler.disable
    def log_peak(module: nn.Module, _: Any, activations: Tensor) -> None:
        peaks[module] = activations.abs().max().item()

    model = llama(depth)
    for name, module in model.named_modules():
        if name.endswith("mlp.act_fn"):
            module.register_forward_hook(log_peak)
    return model


def distilgpt2() -> GPT2LMHeadModel:
    if os.environ.get("HF_HUB_OFFLINE") == "1":  # its shapes, with random weights
        return GPT2LMHeadModel(GPT2Config(n_layer=6))
    disable_progress_bar()
    return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")


@dataclasses.dataclass(frozen=True)
class Workload:
    make: Callable[[], Any]
    # There is one batch of each.
    lengths: tuple[int, ...] = (32,)
    has_dropout: bool = False


SHALLOW, DEEP = "Llama, 4 layers", "Llama, 32 layers"
LARGE = "Llama of 1.1B parameters, bf16"

WORKLOADS = {
    LARGE: Workload(large_llama, (2048,)),
    "distilgpt2": Workload(distilgpt2, (64,), has_dropout=True),
    "distilgpt2, varying lengths": Workload(distilgpt2, (48, 32, 40), has_dropout=True),
    SHALLOW: Workload(functools.partial(llama, 4)),
    f"{SHALLOW}, graph breaks": Workload(functools.partial(llama_with_graph_breaks, 4)),
    DEEP: Workload(functools.partial(llama, 32)),
    f"{DEEP}, non-reentrant checkpoints": Workload(functools.partial(llama, 32, False)),
    f"{DEEP}, reentrant checkpoints": Workload(functools.partial(llama, 32, True)),
}
