"""
Compiles the nested backward that a reentrant checkpoint starts in a compiled backward.

The C++ engine holds a mutex for as long as it is calling a captured graph, and cannot
capture or look up another graph meanwhile. So a graph with such a checkpoint does not
run during that call, but after the engine has returned.

Its Python code still expects to be inside a backward: it may queue a callback, or ask
which nodes will run. So the graph runs as the first node of an eager backward from the
same roots. That node then raises _Finished, which ends the eager backward before it
reaches the real nodes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from .dispatch import Run, run_in_cpp


# The engine starts a new thread after 60 nested backwards, and each level of
# checkpoints uses two.
_MAX_DEPTH = 24


def hand_over(run: Run, fn: Callable[..., Any], *args: Any) -> bool:
    """Defers fn(*args) until the engine has returned. Returns False if it cannot."""
    if not _can_wait(run):
        return False
    work = functools.partial(fn, *args)
    run.after_engine = functools.partial(_run_in_a_backward, run, work)
    return True


def _can_wait(run: Run) -> bool:
    depth, outer = 0, run.outer
    while outer is not None:
        depth, outer = depth + 1, outer.outer
    # A deferred graph cannot return gradients to the engine. There are none to return
    # without `inputs`, which a reentrant checkpoint does not support anyway.
    return (
        depth < _MAX_DEPTH
        and not run.argument("inputs")
        and not run.argument("create_graph")
        and not torch.is_anomaly_enabled()
        and all(isinstance(root, torch.Tensor) for root in run.argument("tensors"))
    )


class _Finished(BaseException):
    pass


class _First(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, work: Callable[[], Any], *roots: torch.Tensor
    ) -> torch.Tensor:
        ctx.work = [work]
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> None:
        ctx.work.pop()()
        raise _Finished


def _run_in_a_backward(run: Run, work: Callable[[], Any]) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        first = _First.apply(work, *run.argument("tensors"))
    run.run_nested = _run_nested
    try:
        keep_graph = run.argument("keep_graph")
        grads = (first.detach(),)
        run_in_cpp(run.engine, (first,), grads, keep_graph, False, (), True, True)
    except _Finished:
        pass


def _run_nested(outer: Run, args: Any, kwargs: Any) -> Any:
    function, outer.function = outer.function, None
    try:
        # CheckpointFunction recomputes with grad mode on, and then calls backward()
        # with grad mode off. Only that last call is compiled.
        if function is CheckpointFunction and not torch.is_grad_enabled():
            return Run(outer.scope, outer.engine, args, kwargs).execute()
        return run_in_cpp(outer.engine, *args, **kwargs)
    finally:
        outer.function = function
