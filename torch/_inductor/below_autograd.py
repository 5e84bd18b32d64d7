"""
Skips the Python autograd kernel of the custom ops in an Inductor graph.

Compiled code never records an autograd graph. So all that this kernel does there is
enter _AutoDispatchBelowAutograd and redispatch, which takes about as long as a small
op. Entering that guard once, around the whole graph, gives each op's implementation the
same dispatch state.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import _maybe_get_opdef
from torch._library.utils import is_builtin
from torch._ops import HigherOrderOperator, OpOverload


def should_run_below_autograd(module: Any) -> bool:
    """
    Whether the graph calls a torch.library.custom_op, and no op that may use autograd.
    """
    found = False
    for node in module.graph.nodes:
        op = node.target
        if op is torch.ops.higher_order.with_effects:
            op = node.args[1]
        if isinstance(op, HigherOrderOperator):
            return False
        if isinstance(op, OpOverload) and not is_builtin(op):
            # A kernel that was not registered by custom_op expects autograd to be on.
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
