"""
Recognizes a backward to which compiled autograd has nothing to add.

If a model is compiled whole, AOTAutograd's backward is already one graph. To inline it would
compile all of it a second way, and each call would pay for the engine's cache key. That can
gain only where there is more to fuse with: an accumulation into .grad, or a hook.
"""

from collections.abc import Sequence
from typing import Any

from ..graph.nodes import is_aot, is_leaf


# A compiled forward with this many inputs that require grad is a model, and not a block.
_MIN_INPUTS = 64
# This many nodes beside it are a loss function.
_MAX_OTHER_NODES = 12


def does_all_the_work(roots: Sequence[Any]) -> bool:
    pending = [getattr(root, "grad_fn", None) for root in roots]
    is_found = False
    for count, node in enumerate(pending):
        if node is None or count > _MAX_OTHER_NODES:
            return False
        successors = [successor for successor, _ in node.next_functions if successor]
        leaves = list(filter(is_leaf, successors))
        if len(leaves) >= _MIN_INPUTS:
            # With a BackwardState, the eager engine would run it uncompiled.
            if not is_aot(node) or node._compiled_autograd_backward_state is not None:
                return False
            # Either answer is correct, so a sample will do.
            if any(map(_has_more_to_do, leaves[:: len(leaves) // 3])):
                return False
            is_found = True
        if len(leaves) < len(successors):
            pending += {s: None for s in successors if not is_leaf(s)}
    return is_found


def _has_more_to_do(node: Any) -> bool:
    leaf = node.variable
    has_hooks = leaf._backward_hooks or leaf._post_accumulate_grad_hooks
    return leaf.grad is not None or bool(has_hooks)
