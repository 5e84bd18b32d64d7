"""
Spares the custom ops in a compiled graph their autograd kernel.

That kernel is Python. In a compiled graph, which never records autograd, all it does is
turn autograd off and dispatch again, and that takes about as long as a small op does.
Turning autograd off once, around the graph, gives each op's body the same state.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import _maybe_get_opdef
from torch._library.utils import is_builtin
from torch._ops import HigherOrderOperator, OpOverload


def should_run_below_autograd(module: Any) -> bool:
    """Whether it has an op of torch.library.custom_op, and none that may use autograd."""
    found = False
    for node in module.graph.nodes:
        op = node.target
        if op is torch.ops.higher_order.with_effects:
            op = node.args[1]
        if isinstance(op, HigherOrderOperator):
            return False
        if isinstance(op, OpOverload) and not is_builtin(op):
            # A kernel that is registered by hand runs with autograd on.
            if _maybe_get_opdef(op) is None:
                return False
            found = True
    return found


def below_autograd(call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    @functools.wraps(call)
    def wrapper(args: list[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return call(args)

    return wrapper
