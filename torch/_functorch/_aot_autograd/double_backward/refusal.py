"""
Makes sure that a second derivative which cannot be computed raises.

The backward graph then runs inside a node that raises when it is reached. The engine skips a
node that leads to none of the tensors that it is asked for, and would silently drop its term.
So this node has to lead to all that the forward's inputs lead to.
"""

from typing import Any

import torch
from torch import Tensor


_UNSUPPORTED = (
    "torch.compile with aot_autograd does not currently support double backward"
)


class Unsupported(RuntimeError):
    """Why the backward of a compiled graph cannot be differentiated."""


class MissingInput(Unsupported):
    """Says what has become of an input."""


def message(ctx: Any) -> str:
    reason = getattr(ctx, "_refusal", None)
    if isinstance(reason, MissingInput):
        return (
            f"The second derivative of a compiled graph needs the graph's inputs, but one "
            f"of them {reason}. Set torch.compiler.config.double_backward = True before "
            f"the forward, so that the graph keeps its inputs, and do not overwrite them."
        )
    return (
        _UNSUPPORTED if reason is None else f"{_UNSUPPORTED} for this graph: {reason}"
    )


def is_wanted(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf that autograd.grad() was asked for
        return True


def anchors(ctx: Any) -> list[Tensor]:
    """Returns the inputs that are still there, and the leaves behind the others."""
    call, found, pending = ctx._call, [], []
    refs = call.refs if call is not None and call.refs else ()
    alive = [x for ref in refs if (x := ref()) is not None and x.grad_fn is not None]
    by_edge = {(x.grad_fn, x.output_nr): x for x in alive}
    for edge in ctx.next_functions:
        if edge in by_edge:
            found.append(by_edge[edge])
        else:
            pending.append(edge[0])
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        successors = [successor for successor, _ in node.next_functions if successor]
        if hasattr(node, "variable"):
            found.append(node.variable)
        elif (
            call is not None and is_wanted(node) and not any(map(is_wanted, successors))
        ):
            # This gradient is for a tensor that is out of reach, as the next one may be.
            raise RuntimeError(message(ctx))
        pending += successors
    return found
