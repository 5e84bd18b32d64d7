"""
Runs a captured graph as the first node of an eager backward, where it needs one.

Note [A graph task for a compiled backward]
The engine never finishes the GraphTask of a backward that it has compiled, so the final
callbacks that C++ code queues on it do not run. If the captured graph runs inside an
eager backward, they are queued on that backward's GraphTask, and do run.

That GraphTask cannot contain the real autograd nodes, or it would execute them. Python
hooks may ask which nodes are going to run, as register_multi_grad_hook does, so a graph
with such hooks has to stay in the original GraphTask.

Note [Reentrant checkpoints in a compiled backward]
The C++ engine holds a mutex for as long as it is calling a captured graph, and cannot
capture or look up the nested backward of a checkpoint meanwhile. So a graph with such a
checkpoint does not run during that call, but after the engine has returned.

Its Python code still expects to be inside a backward: it may queue a callback, or ask
which nodes will run. So the graph runs as the first node of an eager backward from the
same roots. That node then raises _Finished, which ends the eager backward before it
reaches the real nodes.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TYPE_CHECKING

import torch

from . import switch


if TYPE_CHECKING:
    from .run import Run


# The engine starts a new thread after 60 nested backwards, and each level of
# checkpoints uses two.
_MAX_DEPTH = 24


class _Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], Any], *roots: torch.Tensor) -> Any:
        ctx.work = [work]
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.work.pop()()
        return (None,) * len(ctx.needs_input_grad)


def _run_as_node(run: "Run", work: Callable[[], Any], roots: Sequence[Any]) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        node = _Work.apply(work, *roots)
    modes = run.arguments.keep_graph, run.arguments.create_graph
    switch.run_in_cpp(run.engine, (node,), (node.detach(),), *modes, (), True, True)


class _Finished(BaseException):
    pass


def can_defer(run: "Run") -> bool:
    depth, outer = 0, run.outer
    while outer is not None:
        depth, outer = depth + 1, outer.outer
    # A deferred graph cannot return gradients to the engine. There are none to return
    # without `inputs`, which a reentrant checkpoint does not support anyway.
    return (
        depth < _MAX_DEPTH
        and not run.arguments.inputs
        and not run.arguments.create_graph
        and not torch.is_anomaly_enabled()
        and all(isinstance(root, torch.Tensor) for root in run.arguments.tensors)
    )


def defer(run: "Run", fn: Callable[..., Any], *args: Any) -> None:
    """Calls fn(*args) once the engine has returned."""
    run.defer(functools.partial(_run_deferred, run, fn, args))


def _run_deferred(run: "Run", fn: Callable[..., Any], args: Any) -> None:
    def work() -> None:
        fn(*args)
        raise _Finished

    with contextlib.suppress(_Finished):
        _run_as_node(run, work, run.arguments.tensors)


def call_in_task(run: "Run", fn: Callable[..., Any], *args: Any) -> Any:
    """Calls fn inside a new eager GraphTask, and runs the callbacks that it queues."""
    results: list[Any] = []
    with torch.inference_mode(False):
        anchor = torch.empty((), device="cpu", requires_grad=True)
    _run_as_node(run, lambda: results.append(fn(*args)), [anchor])
    return results.pop()
