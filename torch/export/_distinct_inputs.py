"""
Gives each input of an export an example tensor of its own.

Tracing knows a tensor by its identity. If one tensor is the example for two inputs, or
is also a part of the module, the graph reads one of them wherever the model reads either.
"""

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor


def with_distinct_tensors(module: torch.nn.Module, inputs: Any) -> Any:
    """Returns `inputs`, with a copy in place of each tensor that was seen before."""
    seen = {
        id(value)
        for child in module.modules()
        for attributes in (child._parameters, child._buffers, vars(child))
        for value in attributes.values()
    }
    leaves, spec = pytree.tree_flatten(inputs)
    repeated = False
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and id(leaf) in seen:
            leaves[i], repeated = _copy(leaf), True
        seen.add(id(leaf))
    return pytree.tree_unflatten(leaves, spec) if repeated else inputs


def _copy(t: Tensor) -> Tensor:
    copy = (
        t.detach().clone().requires_grad_(t.requires_grad) if t.is_leaf else t.clone()
    )
    # What mark_dynamic and its relatives have recorded
    vars(copy).update({k: v for k, v in vars(t).items() if k.startswith("_dynamo_")})
    return copy
