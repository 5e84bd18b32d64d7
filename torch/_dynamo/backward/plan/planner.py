"""
Makes the program for one call of a captured backward.

The key of the C++ cache does not say which saved tensors belong to a checkpoint, which
functions the hooks are, or which leaves belong to DDP. A Plan holds those facts, and the
program follows from it.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.nn.parallel.distributed import _DDPSink
from torch.utils.checkpoint import _Holder, CheckpointFunction

from ...external_utils import (
    call_accumulate_grad,
    call_hook,
    FakeCompiledAutogradEngine,
)
from ..graph import nodes as fx
from ..reasons import Reason
from .cuts import between_repeats, is_long_enough
from .split import Kind, Part, split


Frames = tuple[int | None, ...]


class Plan(NamedTuple):
    # For each item of packed_data, the index of the checkpoint that saved it, or None.
    frames: Frames
    has_checkpoints: bool
    steps: frozenset[Node]
    regional: bool | None
    # The positions of the leaves that complete a DDP bucket. None without DDP, and
    # empty if any leaf may complete one.
    buckets: tuple[int, ...] | None


def frames_of(packed: Sequence[Any]) -> Frames:
    numbers: dict[object, int] = {}
    frames = [
        numbers.setdefault(p.frame, len(numbers)) if type(p) is _Holder else None
        for p in packed
    ]
    return tuple(frames) if numbers else ()


def is_reentrant_checkpoint(node: Node) -> bool:
    return node.meta.get("function") == fx.class_key(CheckpointFunction)


def _is_always_a_step(node: Node) -> bool:
    functions = CheckpointFunction, _DDPSink
    return node.meta.get("function") in map(fx.class_key, functions)


def callee(node: Node, hooks: Sequence[Any]) -> Hashable:
    if node.target is call_hook:
        return fx.code_of(hooks[fx.hook_index(node)])
    return fx.callee(node)


class Planner:
    def __init__(self, captured: Graph) -> None:
        self.graph = Graph()
        self.graph.output(self.graph.graph_copy(captured, {}))
        # Move each getitem next to its tuple, so that no split comes between them.
        for node in reversed(list(self.graph.nodes)):
            if node.target is operator.getitem and not fx.read_of(node):
                node.meta["call"] = node.args[0].meta["call"]
                node.args[0].append(node)
        # Reads of the graph's arguments are left out, because each part does its own.
        skipped = ("placeholder", "get_attr", "output")
        nodes = [
            n for n in self.graph.nodes if n.op not in skipped and not fx.read_of(n)
        ]
        self.forms = {node: fx.form_of(node) for node in nodes}
        self._by_callee: dict[Hashable, list[Node]] = {}
        for node in nodes:
            self._by_callee.setdefault(fx.callee(node), []).append(node)
        stub = FakeCompiledAutogradEngine._exec_final_callbacks_stub
        self._final_callbacks = self._by_callee[stub]
        self._nodes = [node for node in nodes if node.target is not stub]
        self._hooks_of: dict[Frames, list[tuple[Node, int]]] = {}
        self._cuts_of: dict[Hashable, set[Node]] = {}
        self.is_long = is_long_enough(nodes)

    def find(
        self, callees: Collection[Hashable], frames: Frames, hooks: Sequence[Any]
    ) -> frozenset[Node]:
        """Returns the nodes that call any of `callees`."""
        if frames not in self._hooks_of:
            saved = self._checkpoints(frames)
            nodes = [n for n in self._by_callee.get(call_hook, ()) if n not in saved]
            self._hooks_of[frames] = [(n, fx.hook_index(n)) for n in nodes]
        found = [
            n for n, i in self._hooks_of[frames] if fx.code_of(hooks[i]) in callees
        ]
        return frozenset(found).union(*(self._by_callee.get(c, ()) for c in callees))

    def program(self, plan: Plan, done: Collection[Node] = ()) -> list[Part]:
        """Returns the parts that run the nodes that are not `done`."""
        nodes = [node for node in self._nodes if node not in done]
        steps, cuts = plan.steps, self._cuts(plan)
        if plan.has_checkpoints or plan.buckets is not None:
            steps = steps.union(filter(_is_always_a_step, nodes))
        ready = {} if plan.buckets is None else self._ready()
        leaves = list(ready.values())
        ends = {leaves[position] for position in plan.buckets or ()}
        cuts = cuts | self._cuts_after({n for n in ready if ready[n] in ends}, plan)
        checkpoints = self._checkpoints(plan.frames)
        parts = split(nodes, steps, checkpoints, cuts, ready, ends or set(leaves))
        if self.is_whole(plan, parts) and not steps:
            # See Note [Final callbacks under compiled autograd]
            parts[0].nodes += self._final_callbacks
        return parts

    def is_whole(self, plan: Plan, parts: Sequence[Part]) -> bool:
        """Whether the program is one segment, which no other backward surrounds."""
        return (
            [part.kind for part in parts] == [Kind.SEGMENT]
            and len(parts[0].nodes) >= len(self._nodes)
            and not plan.has_checkpoints
        )

    def _checkpoints(self, frames: Frames) -> dict[Node, int]:
        unpacks: Any = filter(fx.is_unpack, self._nodes if frames else ())
        numbers = {node: frames[node.args[1].args[1]] for node in unpacks}
        return {node: frame for node, frame in numbers.items() if frame is not None}

    def _stretches(self, plan: Plan) -> list[list[Node]]:
        """Groups the nodes into runs, each from one checkpoint to the next."""
        checkpoints = self._checkpoints(plan.frames)
        firsts = {frame: node for node, frame in reversed(checkpoints.items())}
        bounds = {*firsts.values(), *filter(is_reentrant_checkpoint, self._nodes)}
        stretches: list[list[Node]] = [[]]
        for node in self._nodes:
            if node in bounds:
                stretches.append([])
            stretches[-1].append(node)
        return stretches

    def _cuts(self, plan: Plan) -> set[Node]:
        """
        Returns the nodes before which to split between repeated blocks. They do not
        depend on plan.steps, so a new step changes only the segment that contains it.
        """
        key = plan.frames, plan.has_checkpoints, plan.regional
        if key not in self._cuts_of:
            cuts: set[Node] = set()
            for stretch in self._stretches(plan) if plan.regional is not False else ():
                always, alone = bool(plan.regional), not plan.has_checkpoints
                cuts.update(between_repeats(stretch, self.forms, always, alone))
            self._cuts_of[key] = cuts
        return self._cuts_of[key]

    def _ready(self) -> dict[Node, Node]:
        """Maps each accumulation, or the last hook that follows it, to its leaf."""
        leaves: dict[int, Any] = {}
        lasts: dict[int, Node] = {}
        for node in (node for node in self._nodes if "node" in node.meta):
            if node.target is call_accumulate_grad:
                leaves[node.meta["node"]] = node.args[0]
            if node.target in (call_accumulate_grad, call_hook):
                lasts[node.meta["node"]] = node
        return {lasts[position]: leaf for position, leaf in leaves.items()}

    def _cuts_after(self, ends: set[Node], plan: Plan) -> set[Node]:
        """
        Returns the nodes before which to split so that DDP can reduce a finished
        bucket.

        A bucket ends at a different place in each repeat of a block. Splitting there
        would compile the block once per repeat, so such a bucket waits for the end of
        its block.
        """
        if not ends:
            return set()
        bounds = self._cuts(plan).union(*(s[:1] for s in self._stretches(plan)))
        numbers = itertools.accumulate(node in bounds for node in self._nodes)
        stretch = dict(zip(self._nodes, numbers))
        length = Counter(stretch.values())
        repeats = Counter(length.values())
        pairs = itertools.pairwise(self._nodes)
        return {b for a, b in pairs if a in ends and repeats[length[stretch[a]]] == 1}


def describe(
    parts: Sequence[Part], hooks: Sequence[Any], reasons: Mapping[Hashable, Reason]
) -> str:
    """Prints a program, one part on a line. `reasons` says why a callee is a step."""
    lines = []
    for part in parts:
        shown = [n for n in part.nodes if "node" in n.meta and not fx.is_bookkeeping(n)]
        names = [fx.label(node, hooks) for node in shown]
        if len(names) > 6:
            names[3:-2] = [f"{len(names) - 5} more"]
        text = ", ".join(names)
        if part.kind is Kind.RECOMPUTATION:
            text = f"{len(part.nodes)} saved tensors"
        if part.kind is Kind.REDUCER:
            text = f"{len(part.args)} gradients"
        if part.kind is Kind.STEP and shown and callee(shown[0], hooks) in reasons:
            text += ": " + str(reasons[callee(shown[0], hooks)]).partition("\n")[0]
        if text:
            lines.append(f"{part.kind.name.lower():14}{text}")
    return "\n".join(lines)
