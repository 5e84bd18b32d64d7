"""
Runs the parts of a program in order.
See Note [Segments and steps in a compiled backward].

The parts become the lines of one generated function:

    inputs = [values[0], values[4]]
    values[0] = None
    [values[7], values[8]] = global_0(inputs, [sizes[0]], [], (), (), run, compiler)
    del inputs
    args, kwargs = (values[4], values[7]), {}
    values[4] = values[7] = None
    global_1(*args, **kwargs)
    del args, kwargs

A value is released before the call that is its last use, so that the callee can free it
while it runs. The values are in a list, and not in locals, so that another executor can
take over in the middle of a backward.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate

from ...external_utils import call_backward
from ..engine.run import Run
from ..graph.nodes import Form, PLAIN_TYPES, read_of
from ..graph.sizes import entry_of, Pattern, Symbol
from ..plan.slots import last_uses, Slots
from ..plan.split import Kind, Part
from ..policy import CompilerFn
from . import untraced
from .compilers import Version
from .dynamo import NotTraced
from .segments import Aliases, Segment, share_graphs


class Stopped(Exception):
    """
    Raised when Dynamo could not trace a segment. All parts before that segment have
    run, and the segment itself has not.
    """

    def __init__(
        self, call: "SegmentCall", cause: NotTraced, taken: list[Any], version: Version
    ) -> None:
        self.call, self.taken, self._version = call, taken, version
        self.part, self.reason = call.segment.part, cause.reason
        index = cause.node.meta.get("index_in_part") if cause.node else None
        self.culprit = None if index is None else self.part.nodes[index]
        self.done: set[Node] = set()

    def give_up(self) -> None:
        """Called if no split helps. From now on Dynamo may graph break, or raise."""
        self._version.may_split = False


class Executor:
    def __init__(
        self,
        gm: GraphModule,
        slots: Slots,
        parts: Sequence[Part],
        forms: Mapping[Node, Form],
        pattern: Pattern,
        is_whole: bool,
        has_checkpoints: bool,
    ) -> None:
        self._slots, self.parts = slots, parts
        # What it runs eagerly and why, for the report.
        self.notes: list[str] = []
        segments = {
            i: Segment(gm, part, forms, pattern, is_whole)
            for i, part in enumerate(parts)
            if part.kind is Kind.SEGMENT
        }
        # The engine has chosen the dynamic sizes of a whole backward, and caches it.
        self.whole = segments[0] if is_whole else None
        if not is_whole:
            share_graphs(list(segments.values()))

        writer = _Writer(slots, pattern)
        for i, (part, frees) in enumerate(zip(parts, last_uses(parts, slots))):
            if part.kind is Kind.SEGMENT:
                writer.segment(SegmentCall(segments[i], i, has_checkpoints), frees)
            elif part.kind is Kind.RECOMPUTATION:
                writer.recomputation(part.nodes)
            elif part.kind is Kind.REDUCER:
                writer.reducer(part.args, frees)
            else:
                writer.step(gm, part.nodes[0], frees)
        self._run = writer.finish()

    def compile_if_whole(self, compiler: CompilerFn) -> None:
        if self.whole is not None:
            no_aliases = tuple(range(len(self.whole.taken["inputs"])))
            self.whole.graph_for(no_aliases).version(compiler)

    def __call__(self, values: list[Any], *args: Any) -> Any:
        """`args` are the generated function's other arguments. See _Writer.finish()."""
        try:
            return self._run(values, *args)
        except Stopped as e:
            for node, value in zip(e.call.segment.taken["inputs"], e.taken):
                values[self._slots.of[node]] = value
            e.taken.clear()
            e.done = {n for p in self.parts[: e.call.position] for n in p.nodes}
            raise


class _Code(str):
    """A string whose repr has no quotes, so the repr of a container is source code."""

    __slots__ = ()
    __repr__ = str.__str__


class _Writer:
    """Generates an Executor's function. Functions and constants become its globals."""

    def __init__(self, slots: Slots, pattern: Pattern) -> None:
        self._slots, self._pattern = slots, pattern
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def segment(self, call: "SegmentCall", frees: list[int]) -> None:
        taken = call.segment.taken
        self._lines.append(f"inputs = {self._code(taken['inputs'])}")
        self._free(frees)
        rest = (
            taken["sizes"],
            taken["scalars"],
            tuple(taken["hooks"]),
            tuple(taken["packed_data"]),
        )
        results = self._code(call.segment.part.results)
        args = ", ".join(map(self._code, rest))
        self._lines.append(
            f"{results} = {self._code(call)}(inputs, {args}, run, compiler)"
        )
        self._lines.append("del inputs")  # not every compiler clears the list

    def recomputation(self, nodes: Sequence[Node]) -> None:
        results = ", ".join(self._code(node) if node.users else "_" for node in nodes)
        call = self._code(_Recomputation(nodes))
        self._lines.append(f"[{results}] = {call}(hooks, packed_data)")
        self._lines.append("_ = None")

    def reducer(self, leaves: Sequence[Node], frees: list[int]) -> None:
        self._lines.append(f"waiting.tell({', '.join(map(self._code, leaves))})")
        self._free(frees)

    def step(self, gm: GraphModule, node: Any, frees: list[int]) -> None:
        if node.op == "call_function":
            fn, args, kwargs = node.target, node.args, node.kwargs
        else:
            fn = getattr(Interpreter(gm, garbage_collect_values=False), node.op)
            args, kwargs = (node.target, node.args, node.kwargs), {}
        pairs = (f"{self._code(k)}: {self._code(v)}" for k, v in kwargs.items())
        self._lines.append(f"args, kwargs = {self._code(args)}, {{{', '.join(pairs)}}}")
        self._free(frees)
        target = f"{self._code(node)} = " if node.users else ""
        self._lines.append(f"{target}{self._code(fn)}(*args, **kwargs)")
        self._lines.append("del args, kwargs")

    def finish(self) -> Callable[..., Any]:
        arguments = "values, sizes, scalars, hooks, packed_data, run, compiler, waiting"
        header = f"def execute({arguments}):"
        result = f"return {self._code(list(self._slots.output.args[0]))}"  # type: ignore[arg-type]
        source = "\n    ".join([header, *self._lines, result])
        # With a file name inside torch, warnings skip this frame like torch's others.
        exec(compile(source, f"{__file__}:generated", "exec"), self._globals)
        return self._globals["execute"]

    def _free(self, slots: Iterable[int]) -> None:
        if targets := "".join(f"values[{slot}] = " for slot in slots):
            self._lines.append(f"{targets}None")

    def _code(self, value: Any) -> str:
        return repr(map_aggregate(value, lambda leaf: _Code(self._leaf(leaf))))

    def _leaf(self, value: Any) -> str:
        if isinstance(value, Node):
            if value in self._slots.of:
                return f"values[{self._slots.of[value]}]"
            name, index = read_of(value)  # type: ignore[misc]
            if name != "sizes":
                return f"{name}[{index}]"
            value = entry_of(value, self._pattern)
            if isinstance(value, Symbol):
                return f"sizes[{value.number}]"
        name = self._names.setdefault(id(value), f"global_{len(self._names)}")
        self._globals[name] = value
        return name


class _Recomputation:
    def __init__(self, nodes: Sequence[Any]) -> None:
        self._unpacks = [
            (node.args[0].args[1], node.args[1].args[1], _feeds_python(node))
            for node in nodes
        ]

    def __call__(self, hooks: Sequence[Any], packed: Sequence[Any]) -> list[Tensor]:
        return untraced.call(hooks[self._unpacks[0][0]], self._unpack, hooks, packed)

    def _unpack(self, hooks: Sequence[Any], packed: Sequence[Any]) -> list[Tensor]:
        tensors = []
        for hook, index, feeds_python in self._unpacks:
            tensor = hooks[hook](packed[index])
            if feeds_python and packed[index].requires_grad:
                tensor = tensor.detach().requires_grad_()
            tensors.append(tensor)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            # Eager frees a checkpoint's inputs after its last node. The engine keeps
            # all hooks alive until a compiled backward ends, so free the inputs here.
            packed[self._unpacks[0][1]].frame.release_inputs_if_unpacked()
        return tensors


def _feeds_python(node: Node) -> bool:
    return any(user.target is call_backward for user in node.users)


class SegmentCall:
    def __init__(self, segment: Segment, position: int, has_checkpoints: bool) -> None:
        self.segment, self.position = segment, position
        self._has_checkpoints = has_checkpoints
        self._no_aliases = tuple(range(len(segment.taken["inputs"])))
        # The engine passes only tensors, and each of them once.
        self._is_sorted = all(map(read_of, segment.taken["inputs"]))

    def __call__(
        self,
        inputs: list[Any],
        sizes: list[int],
        scalars: list[Any],
        hooks: tuple[Any, ...],
        packed: tuple[Any, ...],
        run: Run,
        compiler: CompilerFn,
    ) -> Any:
        aliases, others = self._sort(inputs)
        graph = self.segment.graph_for(aliases)
        args = inputs, sizes, scalars, hooks, packed + others
        if not inputs:  # Dynamo does not compile a frame that has no tensor
            return graph.gm.forward(*args)
        try:
            return graph.call(compiler, run, self._has_checkpoints, *args)
        except NotTraced as e:
            remaining = iter(others)
            taken = [next(remaining) if i is None else inputs[i] for i in aliases]
            inputs.clear()
            raise Stopped(self, e, taken, graph.version(compiler)) from None

    def _sort(self, inputs: list[Any]) -> tuple[Aliases, tuple[Any, ...]]:
        """
        Removes duplicates and non-tensors from `inputs`, as Dynamo requires. Returns
        each original item's index in `inputs` (None for a non-tensor), and the
        non-tensors.
        """
        if self._is_sorted or (
            len(set(map(id, inputs))) == len(inputs)
            and PLAIN_TYPES.issuperset(map(type, inputs))
        ):
            return self._no_aliases, ()
        tensors = {id(value): value for value in inputs if isinstance(value, Tensor)}
        places = dict(zip(tensors, self._no_aliases))
        aliases = tuple(map(places.get, map(id, inputs)))
        others = tuple(value for value in inputs if id(value) not in places)
        inputs[:] = tensors.values()
        return aliases, others
