"""
Calls the backward of a compiled forward as a step, where it cannot be inlined.

An inlined backward is only AOTAutograd's graph, with its saved tensors and gradients as
inputs. Some graphs need more, which CompiledFunction.backward gives them. As a step, the
backward is still compiled, by the compiler of its forward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.custom_op_key import nodes_of
from torch.fx import GraphModule

from ..engine.run import take_over
from ..reasons import Kind, Reason
from . import untraced


def why_not_inlined(
    bw_module: GraphModule, ctx: Any, grads: Sequence[Any]
) -> Reason | None:
    metadata, call = ctx._forward_cls.metadata, ctx._call
    # See Note [Higher derivatives of a compiled graph]
    if torch.is_grad_enabled() and take_over().policy.screens:
        return Reason(Kind.NOT_INLINED, "is to be differentiated again")
    if call is not None and call.lacks(grads):
        return Reason(Kind.NOT_INLINED, "gets only some of its gradients")
    if metadata.num_graphsafe_rng_states:
        return Reason(Kind.NOT_INLINED, "recomputes random numbers")
    if metadata.num_tensors_saved_with_no_vc_check:
        return Reason(Kind.NOT_INLINED, "takes tensors that were set on a ctx")
    for node in nodes_of(bw_module):
        # That is an index into a table of the process that traced the graph, which may
        # have come from a cache. A warm cache is not to change the program.
        if "kernel_idx" in node.kwargs:
            return Reason(Kind.NOT_INLINED, "launches a user's kernel")
        if getattr(node.target, "namespace", None) == "streams":
            return Reason(Kind.NOT_INLINED, "uses streams")
    return None


class _Context:
    """The engine has released the real ctx's tensors, and passed them to the graph."""

    def __init__(self, real: Any, saved: list[torch.Tensor]) -> None:
        self._real, self._saved = real, saved

    @property
    def saved_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._saved)

    def maybe_clear_saved_tensors(self) -> None:
        self._saved.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def call_aot_backward(ctx: Any, saved: list[torch.Tensor], grads: list[Any]) -> Any:
    """Empties both lists, so that the backward frees each tensor at its last use."""
    return untraced.call(ctx, ctx._forward_cls.backward, _Context(ctx, saved), grads)
