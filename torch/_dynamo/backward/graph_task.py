"""
Runs a captured backward as the only node of an eager backward, if C++ code needs that.

Note [A graph task for a compiled backward]
The engine never finishes the GraphTask of a backward that it has compiled, so the final
callbacks that C++ code queues on it do not run. If the captured graph runs inside an
eager backward, they are queued on that backward's GraphTask, and do run.

That GraphTask cannot contain the real autograd nodes, or it would execute them. Python
hooks may ask which nodes are going to run, as register_multi_grad_hook does, so a graph
with such hooks has to stay in the original GraphTask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ..external_utils import call_hook
from . import calls
from .dispatch import Run, run_in_cpp


class TaskPolicy:
    """Decides which calls of one captured graph run inside an eager GraphTask."""

    def __init__(self, gm: GraphModule) -> None:
        nodes = [node for node in gm.graph.nodes if not calls.is_unpack(node)]
        self._has_cpp = any(map(calls.is_untraced_cpp, nodes))
        self._has_python = any(
            node.target is call_hook or "function" in node.meta for node in nodes
        )

    def call(self, run: Run, fn: Callable[..., Any], *args: Any) -> Any:
        if self._has_python or not (self._has_cpp or run.waiting):
            return fn(*args)
        run.has_task = True
        return call_in_task(run, fn, *args)


class _Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], None], anchor: torch.Tensor) -> Any:
        ctx.work = work
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.work()
        return None, None


def call_in_task(run: Run, fn: Callable[..., Any], *args: Any) -> Any:
    """Calls fn inside a new eager GraphTask, and runs the callbacks that it queues."""
    results: list[Any] = []
    with torch.inference_mode(False), torch.enable_grad():
        anchor = torch.empty((), device="cpu", requires_grad=True)
        root = _Work.apply(lambda: results.append(fn(*args)), anchor)
    modes = run.argument("keep_graph"), run.argument("create_graph")
    run_in_cpp(run.engine, (root,), (root.detach(),), *modes, (), True, True)
    return results.pop()
