"""Traverses an autograd graph, to find out what the engine does not tell Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import _get_grad_fn_or_grad_acc


def node_of(tensor: Any) -> Any:
    with torch.inference_mode(False):
        return _get_grad_fn_or_grad_acc(tensor)


def reachable(roots: Sequence[Any]) -> list[Any]:
    """
    Returns the autograd nodes that are reachable from `roots`, breadth first. Roots
    that do not require grad are skipped, as the engine will raise for them.
    """
    valid = [root for root in roots if getattr(root, "requires_grad", True)]
    nodes = list(dict.fromkeys(map(node_of, valid)))
    seen = {None, *nodes}
    for node in nodes:
        for successor, _ in node.next_functions:
            if successor not in seen:
                seen.add(successor)
                nodes.append(successor)
    return nodes
