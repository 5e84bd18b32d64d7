"""The models of step_speed.py, and the batches that they train on."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.resnet.modeling_resnet import ResNetBasicLayer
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


def resnet18() -> nn.Module:
    config = ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    return ResNetForImageClassification(config)


class MessagePassing(nn.Module):
    """Each node adds up gated messages from its neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.norm = nn.Linear(width, 3 * width), nn.LayerNorm(width)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        query, key, value = self.project(x).chunk(3, dim=1)
        source, target = edges
        messages = (query[target] + key[source]).sigmoid() * value[source]
        return self.norm(x.index_add(0, target, messages.to(x.dtype))).relu()


class GraphNetwork(nn.Module):
    def __init__(self, depth: int = 6, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MessagePassing(width) for _ in range(depth))

    def forward(self, x: Tensor, edges: Tensor, labels: Tensor) -> dict[str, Tensor]:
        for layer in self.layers:
            x = layer(x, edges)
        return {"loss": nn.functional.cross_entropy(x, labels)}


# The modules that are compiled one by one, in the variants that compile each block
BLOCKS = GradientCheckpointingLayer, ResNetBasicLayer, MessagePassing


def tokens(model: Any, length: int) -> dict[str, Any]:
    ids = torch.randint(model.config.vocab_size, (BATCH_SIZE, length))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def images(model: Any, side: int) -> dict[str, Any]:
    labels = torch.randint(model.config.num_labels, (8,))
    return {"pixel_values": torch.randn(8, 3, side, side), "labels": labels}


def graph(model: Any, nodes: int) -> dict[str, Any]:
    edges, labels = torch.randint(nodes, (2, 8 * nodes)), torch.randint(64, (nodes,))
    return {"x": torch.randn(nodes, 64), "edges": edges, "labels": labels}


@dataclasses.dataclass(frozen=True)
class Workload:
    make: Callable[[], Any]
    # There is one batch of each.
    lengths: tuple[int, ...] = (32,)
    has_dropout: bool = False
    # Takes the model and a length, and gives the model's arguments.
    batch: Callable[[Any, int], dict[str, Any]] = tokens
    # How many backwards add up their gradients in a step
    micro_batches: int = 1


SHALLOW, DEEP = "Llama, 4 layers", "Llama, 32 layers"
LARGE = "Llama of 1.1B parameters, bf16"

WORKLOADS = {
    LARGE: Workload(large_llama, (2048,)),
    "distilgpt2, 4 micro-batches": Workload(
        distilgpt2, (32,), has_dropout=True, micro_batches=4
    ),
    "distilgpt2": Workload(distilgpt2, (64,), has_dropout=True),
    "distilgpt2, varying lengths": Workload(distilgpt2, (48, 32, 40), has_dropout=True),
    "ResNet-18": Workload(resnet18, (64,), batch=images),
    "Graph network": Workload(GraphNetwork, (1024,), batch=graph),
    SHALLOW: Workload(functools.partial(llama, 4)),
    f"{SHALLOW}, graph breaks": Workload(functools.partial(llama_with_graph_breaks, 4)),
    DEEP: Workload(functools.partial(llama, 32)),
    f"{DEEP}, non-reentrant checkpoints": Workload(functools.partial(llama, 32, False)),
    f"{DEEP}, reentrant checkpoints": Workload(functools.partial(llama, 32, True)),
}
