"""
Replaces the graph inputs that are ZeroTensors with real zeros.

A ZeroTensor has no storage, so a kernel that read one would dereference a null pointer.
Forward-mode AD creates them for missing tangents, and autograd saves them. Dynamo
guards on dispatch keys, so a graph that was compiled without one never gets one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree


def is_zero_tensor(value: object) -> bool:
    return type(value) is torch.Tensor and value._is_zerotensor()


def _allocate(t: torch.Tensor) -> torch.Tensor:
    real = torch.empty_strided(t.size(), t.stride(), dtype=t.dtype, device=t.device)
    return real.copy_(t)


def with_allocated_zeros(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        return compiled(*pytree.tree_map_only(is_zero_tensor, _allocate, args))

    # Dynamo's own marks would make it call `compiled` in place of the wrapper.
    for name, value in getattr(compiled, "__dict__", {}).items():
        if not name.startswith("_torchdynamo"):
            setattr(wrapper, name, value)
    return wrapper
