"""
Runs the parts of a backward in order. See Note [Segments and steps in a compiled backward].

All values live in one list. Each part takes its arguments out of it, and drops those
that no later part needs before it runs, so that it can free them as it goes.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from ..external_utils import call_backward
from . import untraced
from .calls import Form, read_of
from .dispatch import Run
from .program import Kind, Part
from .scope import CompilerFn
from .segments import ARGUMENTS, Segment, share_graphs
from .tracing import NotTraced, Request


class Slots:
    """Where each value of a graph is in the list."""

    def __init__(self, root: GraphModule, graph: Graph) -> None:
        self.output = graph.output_node()
        reads = {n: r for n in graph.nodes if n.users and (r := read_of(n))}
        used = set(reads.values())
        self._indices = [sorted(i for a, i in used if a == name) for name in ARGUMENTS]
        order = [(a, i) for a, ids in zip(ARGUMENTS, self._indices) for i in ids]
        places = {read: slot for slot, read in enumerate(order)}
        self.of = {node: places[read] for node, read in reads.items()}
        self._rest: list[Any] = []
        for node in graph.nodes:
            if node.op != "placeholder" and node not in reads and node.users:
                self.of[node] = len(order) + len(self._rest)
                is_attr = node.op == "get_attr"
                self._rest.append(
                    operator.attrgetter(node.target)(root) if is_attr else None
                )

    def take(self, args: Sequence[Sequence[Any]]) -> list[Any]:
        """Empties the first argument, as a compiled graph does."""
        values = [arg[i] for arg, indices in zip(args, self._indices) for i in indices]
        args[0].clear()  # type: ignore[attr-defined]
        return values + self._rest


class Stopped(Exception):
    """Dynamo did not trace a segment. All parts before it have run, and it has not."""

    def __init__(self, call: "SegmentCall", cause: NotTraced, done: set[Node]) -> None:
        self.call, self.cause, self.done = call, cause, done


class Executor:
    def __init__(
        self,
        gm: GraphModule,
        slots: Slots,
        parts: Sequence[Part],
        forms: Mapping[Node, Form],
        has_checkpoints: bool,
    ) -> None:
        self._slots = slots
        self._outputs: Any = slots.output.args[0]
        needed = {slots.of[node] for node in slots.output.all_input_nodes}
        last_uses = []
        for part in reversed(parts):
            taken = {slots.of[node] for node in part.args}
            last_uses.append(list(taken - needed))
            needed |= taken

        segments = {
            i: Segment(gm, part, forms)
            for i, part in enumerate(parts)
            if part.kind is Kind.SEGMENT
        }
        share_graphs(list(segments.values()))
        self._parts = parts
        self._calls: list[Any] = []
        for i, (part, frees) in enumerate(zip(parts, reversed(last_uses))):
            if part.kind is Kind.SEGMENT:
                call = SegmentCall(segments[i], slots, frees, has_checkpoints)
            elif part.kind is Kind.RECOMPUTATION:
                call = _Recomputation(part.nodes, slots, frees)
            else:
                call = _Step(gm, part.nodes[0], slots, frees)
            self._calls.append(call)

    def __call__(self, values: list[Any], run: Run, compiler: CompilerFn) -> Any:
        for call in self._calls:
            try:
                call(values, run, compiler)
            except NotTraced as e:
                parts = self._parts[: self._calls.index(call)]
                raise Stopped(call, e, {n for p in parts for n in p.nodes}) from None
        slots = self._slots.of
        return [None if node is None else values[slots[node]] for node in self._outputs]


class _Step:
    def __init__(
        self, gm: GraphModule, node: Any, slots: Slots, frees: list[int]
    ) -> None:
        self._node, self._slots, self._frees = node, slots.of, frees
        self._result = slots.of.get(node)
        self._fn = node.target
        if node.op != "call_function":
            run = getattr(Interpreter(gm, garbage_collect_values=False), node.op)
            self._fn = lambda *args, **kwargs: run(node.target, args, kwargs)
        # Most steps store a gradient, and have no more than nodes for arguments.
        is_flat = not node.kwargs and all(isinstance(arg, Node) for arg in node.args)
        self._flat = [slots.of[arg] for arg in node.args] if is_flat else None

    def __call__(self, values: list[Any], run: Run, compiler: CompilerFn) -> None:
        if self._flat is not None:
            args, kwargs = [values[slot] for slot in self._flat], {}
        else:
            node, slots = self._node, self._slots
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: values[slots[n]])
        for slot in self._frees:
            values[slot] = None
        result = self._fn(*args, **kwargs)
        if self._result is not None:
            values[self._result] = result


class _Recomputation:
    def __init__(self, nodes: Sequence[Any], slots: Slots, frees: list[int]) -> None:
        self._frees = frees
        self._unpacks: list[Any] = [
            (*map(slots.of.get, (*node.args, node)), _feeds_python(node))
            for node in nodes
        ]

    def __call__(self, values: list[Any], run: Run, compiler: CompilerFn) -> None:
        untraced.call(self._unpack, values)
        for slot in self._frees:
            values[slot] = None

    def _unpack(self, values: list[Any]) -> None:
        for hook, packed, result, feeds_python in self._unpacks:
            holder = values[packed]
            tensor = values[hook](holder)
            if feeds_python and holder.requires_grad:
                tensor = tensor.detach().requires_grad_()
            if result is not None:
                values[result] = tensor
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            # Eager drops a block's inputs with its last node, but the engine holds on to
            # all hooks for the whole of a compiled backward.
            values[self._unpacks[0][1]].frame.release_inputs_if_unpacked()


def _feeds_python(node: Node) -> bool:
    return any(user.target is call_backward for user in node.users)


class SegmentCall:
    def __init__(
        self, segment: Segment, slots: Slots, frees: list[int], has_checkpoints: bool
    ) -> None:
        self.segment, self._has_checkpoints = segment, has_checkpoints
        self._values, _, *self._others = (
            [slots.of[node] for node in segment.taken[name] if name != "sizes"]
            for name in ARGUMENTS
        )
        # A size that is an argument of the shared graph may be a constant in this one.
        self._sizes = [(slots.of.get(size), size) for size in segment.taken["sizes"]]
        self._results = [slots.of[node] for node in segment.part.results]
        self._frees_before = [slot for slot in frees if slot in self._values]
        self._frees_after = [slot for slot in frees if slot not in self._values]

    def __call__(self, values: list[Any], run: Run, compiler: CompilerFn) -> None:
        inputs, aliases, others = self._sort(values)
        sizes = [size if slot is None else values[slot] for slot, size in self._sizes]
        scalars, hooks, packed = ([values[slot] for slot in s] for s in self._others)
        graph = self.segment.graph_for(aliases)
        for slot in self._frees_before:
            values[slot] = None

        args = inputs, sizes, scalars, tuple(hooks), (*packed, *others)
        request = Request(inputs, graph, sizes, graph.may_refuse, self._has_checkpoints)
        try:
            if inputs:
                results = graph.versions.call(compiler, run, request, *args)
            else:  # Dynamo does not compile a frame that has no tensor
                results = graph.versions.graph.forward(*args)
        except NotTraced:
            remaining = iter(others)
            for slot, index in zip(self._values, aliases):
                values[slot] = next(remaining) if index is None else inputs[index]
            raise
        for slot in self._frees_after:
            values[slot] = None
        for slot, result in zip(self._results, results):
            values[slot] = result

    def give_up(self, values: list[Any]) -> None:
        """No cut helps, so from now on Dynamo may break the graph, or raise."""
        self.segment.graph_for(self._sort(values)[1]).may_refuse = False

    def _sort(self, values: list[Any]) -> tuple[list[Tensor], Any, list[Any]]:
        """Dynamo needs the tensors in `inputs` to be distinct, and nothing else there."""
        inputs: list[Tensor] = []
        aliases: list[int | None] = []
        others = []
        seen: dict[int, int] = {}
        for slot in self._values:
            value = values[slot]
            if isinstance(value, Tensor):
                index = seen.setdefault(id(value), len(inputs))
                if index == len(inputs):
                    inputs.append(value)
                aliases.append(index)
            else:
                aliases.append(None)
                others.append(value)
        return inputs, tuple(aliases), others
