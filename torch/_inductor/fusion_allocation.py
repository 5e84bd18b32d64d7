"""
Limits the memory that a fused kernel allocates. See config.max_fusion_allocation_ratio.

A kernel allocates all of its outputs before it frees any of its inputs. So if the
pointwise work of many layers is fused into one kernel, all their outputs and inputs are
alive at once. Unfused, each layer would have freed its tensors before the next began.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch.utils._ordered_set import OrderedSet

from . import ir
from .scheduler import OutputNode
from .utils import get_dtype_size
from .virtualized import V


if TYPE_CHECKING:
    from .scheduler import BaseSchedulerNode


# A kernel may always allocate this many times its largest output. A single layer needs
# that much, and in a graph of one layer it is a large fraction of the inputs.
_ALWAYS_ALLOWED = 4


def allocates_too_much(
    node1: BaseSchedulerNode, node2: BaseSchedulerNode, ratio: float
) -> bool:
    nodes = OrderedSet([*node1.get_nodes(), *node2.get_nodes()])
    if len(nodes) <= _ALWAYS_ALLOWED:
        return False

    sizes: list[int] = []
    last_made, first_freed = -math.inf, math.inf
    for node in nodes:
        for buffer in node.get_outputs():
            users = [
                user.node
                for user in buffer.users
                if not (user.is_weak or user.get_name() in V.graph.removed_operations)
            ]
            if buffer.get_mutations() or all(user in nodes for user in users):
                continue  # This buffer needs no allocation.
            sizes.append(_size_hint(buffer.node))
            last_made = max(last_made, node.min_order)
            first_freed = min(first_freed, max(map(_order, users)))

    # If the outputs are all alive at once even unfused, fusing costs no extra memory.
    if first_freed >= last_made or sum(sizes) <= _ALWAYS_ALLOWED * max(sizes):
        return False
    return sum(sizes) > ratio * sum(map(_size_hint, V.graph.graph_inputs.values()))


def _order(user: BaseSchedulerNode | OutputNode) -> float:
    return math.inf if isinstance(user, OutputNode) else user.max_order


def _size_hint(value: object) -> int:
    """Estimates the size of a tensor in bytes, without adding a guard."""
    if not isinstance(value, ir.IRNode) or not value.has_tensor_output():
        return 0
    numel = V.graph.sizevars.optimization_hint(value.get_numel(), fallback=0)
    return numel * get_dtype_size(value.get_dtype())
