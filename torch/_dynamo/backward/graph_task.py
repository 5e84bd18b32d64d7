"""
Runs a captured backward as the one node of an eager backward, where it needs that.

Note [A graph task for a compiled backward]
The engine never finishes the graph task of a backward that it has compiled, so callbacks
that C++ queues on it do not run. And once the engine has returned, as it has for a graph
with a reentrant checkpoint, there is no task at all. So code that may look at the task
gets an eager one.

Hooks ask that task which nodes it is going to run. For those answers, the real nodes are
among its `inputs`. They cannot be reached from its root, so it never runs them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.fx import GraphModule

from ..external_utils import call_hook
from . import calls
from .dispatch import Run, run_in_cpp


class TaskPolicy:
    """Tells which calls of one captured graph need a task. Traced Python does not."""

    def __init__(self, gm: GraphModule) -> None:
        nodes: Any = [node for node in gm.graph.nodes if not calls.is_unpack(node)]
        hooks = [node for node in nodes if node.target is call_hook]
        self.has_python = bool(hooks) or any("function" in n.meta for n in nodes)
        self._hooks = [node.args[0].args[1] for node in hooks]
        self._is_never_traced = any(map(calls.is_untraced_cpp, nodes)) or any(
            node.kwargs["hook_type"] == "post_acc_grad_hook" for node in hooks
        )
        # The compiler and the hooks of the last call, if all its Python was traced.
        self._traced: Any = None

    def call(self, run: Run, fn: Callable[..., Any], *args: Any) -> Any:
        """`args` are those that the engine gives to a captured graph."""
        if run.waiting:  # the reducer finishes in a callback
            return call_in_task(run, self.has_python, fn, *args)
        if run.scope.fallback is None or not (self.has_python or self._is_never_traced):
            return fn(*args)
        *_, hooks, _ = args
        key = run.scope.compiler_fn, *[calls.hook_callee(hooks[i]) for i in self._hooks]
        if self._is_never_traced or key != self._traced:
            result = call_in_task(run, self.has_python, fn, *args)
        else:
            result = fn(*args)
        self._traced = None if run.has_run_python else key
        return result


class _Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], None], anchor: torch.Tensor) -> Any:
        ctx.work = work
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.work()
        return None, None


def call_in_task(run: Run, has_python: bool, fn: Callable[..., Any], *args: Any) -> Any:
    results: list[Any] = []
    with torch.inference_mode(False), torch.enable_grad():
        anchor = torch.empty((), device="cpu", requires_grad=True)
        root = _Work.apply(lambda: results.append(fn(*args)), anchor)
    nodes = run.nodes_to_run() if has_python else ()
    inputs = (anchor, *[GradientEdge(node, 0) for node in nodes])
    keep_graph, run.has_task = run.argument("keep_graph"), True
    run_in_cpp(
        run.engine, (root,), (root.detach(),), keep_graph, False, inputs, True, True
    )
    return results.pop()
