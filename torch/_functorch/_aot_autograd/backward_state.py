"""Runs a backward that has a BackwardState, if compiled autograd has not inlined it."""

import contextlib
from typing import Any

import torch
from torch.fx import Interpreter

from .effect_tokens import without_effect_tokens


class _Uncompiled(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # A compiled forward may save a tensor with other strides than it was traced with.
        if target is torch.ops.aten.view.default:
            target = torch.ops.aten.reshape.default
        return super().call_function(target, args, kwargs)


def run_with_state(ctx: Any, args: list[Any], disable_amp: bool) -> Any:
    """The graph calls Python hooks that only the state knows, so no backend can take it."""
    function = ctx._forward_cls
    position = len(args) - function.metadata.num_graphsafe_rng_states
    args.insert(position, ctx._compiled_autograd_backward_state)
    graph = without_effect_tokens(function._lazy_backward_info.bw_module)
    interpreter = _Uncompiled(graph)
    interpreter.extra_traceback = False  # the error of a hook stays as it is
    with torch._C._DisableAutocast() if disable_amp else contextlib.nullcontext():
        return interpreter.boxed_run(args)
