"""
Runs a captured backward that has checkpoints as one graph.

See Note [Eager steps in a compiled backward].
"""

import functools
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.immutable_collections import immutable_list
from torch.fx.node import map_arg
from torch.utils.checkpoint import _Holder

from . import eager_step_op, untraced_backward
from .autograd_context import CompiledVersions
from .autograd_scope import Scope
from .compiled_autograd import compiled_autograd_log
from .eager_step_graph import CannotSplit, is_input, Saved, SplitGraph
from .external_utils import call_accumulate_grad
from .utils import set_locals_to_steal


class CheckpointedBackward:
    """
    The capture does not see which saved tensors are a checkpoint's, so each call looks
    for itself, and there is a split of the graph for each answer.
    """

    def __init__(self, graph: GraphModule, has_reentrant: bool) -> None:
        self._graph = graph
        self._has_reentrant = has_reentrant
        self._plans: dict[tuple[Any, ...], _Plan | None] = {}

    def choose(
        self, scope: Scope, inputs: Sequence[Tensor], packed: Sequence[Any]
    ) -> Any:
        """What to call in place of the compiled graph, or None."""
        holders = {i: p for i, p in enumerate(packed) if type(p) is _Holder}
        if (
            not (holders or self._has_reentrant)
            or torch.is_grad_enabled()
            or not all(holder.layout for holder in holders.values())
            or not all(map(_is_plain, inputs))
        ):
            return None
        blocks: dict[object, int] = {}
        key = tuple(
            (i, blocks.setdefault(holder.frame, len(blocks)), holder.layout[-1])  # type: ignore[index]
            for i, holder in holders.items()
        )
        if key not in self._plans:
            try:
                self._plans[key] = _Plan(
                    self._graph, {i: Saved(b, d) for i, b, d in key}
                )
            except CannotSplit as e:
                compiled_autograd_log.info("Checkpoints will break the graph: %s", e)
                self._plans[key] = None
        plan = self._plans[key]
        return plan and functools.partial(plan.run, plan.versions.get(scope))


def _is_plain(tensor: Tensor) -> bool:
    # FSDP frees the storage of a weight, and a hook brings it back. Only a graph break
    # keeps the graph from reading it before then.
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
    )


@functools.lru_cache(1024)
def _meta_tensor(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="meta")


class _Plan:
    def __init__(self, graph: GraphModule, saved: dict[int, Saved]) -> None:
        self.split = SplitGraph(graph, saved)
        self.saved = saved
        set_locals_to_steal(self.split.module, ["inputs"])
        self.versions = CompiledVersions(self.split.module)
        self.placeholders = graph.graph.find_nodes(op="placeholder")
        self.outputs: Any = graph.graph.output_node().args[0]
        # Each step as runs of nodes, with whether they unpack what a checkpoint saved
        steps, is_saved = self.split.steps, self.split.saved.__contains__
        self.runs = [
            [(unpacks, list(run)) for unpacks, run in groupby(step.nodes, is_saved)]
            for step in steps
        ]
        others = (n for step in steps for n in step.nodes if not is_saved(n))
        self.uses = Counter(source for n in others for source in n.all_input_nodes)
        self.uses.update(node for step in steps for node in step.results)
        self.inputs = list(filter(is_input, self.uses))

    def run(self, compiled_fn: Any, *args: Any) -> Any:
        *others, packed = args
        state = _State(self, args)
        args[0][:] = [args[0][index] for index in self.split.kept_inputs]
        # Dynamo takes the layout of each saved tensor from these, and guards on it.
        packed = tuple(
            _meta_tensor(*p.layout[:-1]) if i in self.saved else p
            for i, p in enumerate(packed)
        )
        eager_step_op.run_step = state.run_step
        try:
            outputs = compiled_fn(*others, packed)
        finally:
            eager_step_op.run_step = None
        return [state.unless_undefined(n, o) for n, o in zip(self.outputs, outputs)]


class _State:
    """One run of the steps. It holds each value for just as long as one needs it."""

    def __init__(self, plan: _Plan, args: Sequence[Any]) -> None:
        self.split, self.runs = plan.split, plan.runs
        *_, self.hooks, self.packed = args
        self.uses = dict(plan.uses)
        self.undefined: set[Node] = set()
        given = dict(zip(plan.placeholders, args))

        def read(node: Any) -> Any:
            if node.op == "placeholder":
                return given[node]
            return node.target(read(node.args[0]), *node.args[1:])

        self.values = {node: read(node) for node in plan.inputs}
        given.clear()  # `read` is in a cycle with itself
        self.keep_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        self.dispatch_keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

    def unless_undefined(self, node: Node, grad: Tensor | None) -> Tensor | None:
        origins = self.split.origins.get(node)
        return None if origins and origins <= self.undefined else grad

    def run_step(
        self, index: int, args: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        step, values = self.split.steps[index], self.values
        for node, arg in zip(step.args, args):
            values[node] = self.unless_undefined(node, arg)
        # The compiled graph runs without autocast, and may run below autograd.
        with torch._C._ForceDispatchKeyGuard(*self.dispatch_keys):
            for unpacks, nodes in self.runs[index]:
                if unpacks:
                    untraced_backward.call(self._unpack, nodes)
                else:
                    for node in nodes:
                        self._evaluate(node)

        results = [values[node] for node in step.results]
        self._release(step.results)
        self.undefined.update(n for n, r in zip(step.results, results) if r is None)
        return results

    def _unpack(self, nodes: Sequence[Any]) -> None:
        frames = set()
        for node in nodes:
            hook, data = node.args
            holder = self.packed[data.args[1]]
            tensor = self.hooks[hook.args[1]](holder)
            if node in self.uses:
                self.values[node] = tensor
            frames.add(holder.frame)
        if not self.keep_graph:
            # Eager drops a block's inputs with its last node, but the engine holds on to
            # all hooks for the whole of a compiled backward.
            for frame in frames:
                frame.release_inputs_if_unpacked()

    def _evaluate(self, node: Node) -> None:
        operands: Any = map_arg(node.args, self.values.__getitem__)
        self._release(node.all_input_nodes)
        result = _call(node, operands)
        if node in self.uses:
            self.values[node] = result

    def _release(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.uses[node] -= 1
            if not self.uses[node]:
                del self.values[node]


def _call(node: Any, operands: Sequence[Any]) -> Any:
    if node.target is not call_accumulate_grad:
        return node.target(*_mutable(operands), **node.kwargs)
    # A reentrant checkpoint may have added to this gradient since the capture.
    variable, _, grad, _ = operands
    if grad is not None:
        call_accumulate_grad(variable, variable.grad, grad, False)
    return variable.grad


def _mutable(operands: Sequence[Any]) -> list[Any]:
    return [list(x) if type(x) is immutable_list else x for x in operands]
