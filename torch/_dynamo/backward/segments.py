"""
Shares one FX graph among all segments with the same code, in this backward or another.

A segment's graph takes the same five arguments as an unsplit backward. Its sizes are
constants, so a block of another width gets its own graph. If a later backward has this
code with other sizes, those that differ become arguments, as automatic dynamic shapes
would have it. See Note [Size patterns in a compiled backward].
"""

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ..utils import set_locals_to_steal
from .calls import argument_of, Form, is_python, map_operands
from .compilers import CompiledVersions
from .program import Part
from .sizes import covers, entry_of, first_places, generalize, Pattern, Symbol


ARGUMENTS = ("inputs", "sizes", "scalars", "hooks", "packed_data")

# For each value that a segment takes, its index in `inputs`. None for a non-tensor.
Aliases = tuple[int | None, ...]


@dataclasses.dataclass
class SegmentGraph:
    versions: CompiledVersions
    has_python: bool
    # How often Dynamo has compiled it.
    compiles: int = 0
    # Whether Dynamo may raise NotTraced for this graph. False once it is known that no
    # further split avoids the graph break.
    may_split: bool = True


# All segment graphs, keyed by their code, then their sizes, then their Aliases.
_graphs: dict[Hashable, dict[Pattern, dict[Aliases, SegmentGraph]]] = defaultdict(dict)
_ids = itertools.count()


def reset() -> None:
    global _ids
    _graphs.clear()
    _ids = itertools.count()


class Segment:
    def __init__(
        self,
        root: GraphModule,
        part: Part,
        forms: Mapping[Node, Form],
        pattern: Pattern,
    ) -> None:
        self._root, self.part = root, part
        own = {node: i for i, node in enumerate(part.nodes)}
        taken: dict[Node, int] = {}
        code: list[Hashable] = []
        self._sizes: list[int | Node] = []
        for node in part.nodes:
            form = forms[node]
            wiring = (
                own[s] if s in own else ~taken.setdefault(s, len(taken))
                for s in form.operands
            )
            code.append((form.key, *wiring))
            self._sizes += form.sizes

        # The nodes whose values go into each of the graph's arguments. Whether one of
        # the `inputs` is a tensor or None is known only at the call.
        self.taken: dict[str, list[Any]] = {name: [] for name in ARGUMENTS}
        for node in taken:
            if node.op == "get_attr":
                code.append(node.meta["origin"])
            else:
                code.append(argument_of(node) or "inputs")
                self.taken[argument_of(node) or "inputs"].append(node)
        self.code = (*code, tuple(own[node] for node in part.results))
        entries = [entry_of(size, pattern) for size in self._sizes]
        self.sizes = generalize(entries, entries)
        self._shared: dict[Aliases, SegmentGraph] = {}

    def use_sizes(self, sizes: Pattern) -> None:
        self.sizes = sizes
        # A size that is an argument of the shared graph may be a constant in this one.
        self.taken["sizes"] = [self._sizes[place] for place in first_places(sizes)]
        self._shared = _graphs[self.code].setdefault(sizes, {})

    def graph_for(self, aliases: Aliases) -> SegmentGraph:
        graph = self._shared.get(aliases)
        if graph is None:
            versions = CompiledVersions(self._build(aliases))
            has_python = any(map(is_python, self.part.nodes))
            graph = self._shared[aliases] = SegmentGraph(versions, has_python)
        return graph

    def node_named(self, name: str) -> Node | None:
        """Maps a node name in the segment's graph back to the captured node."""
        names = {_name(i): node for i, node in enumerate(self.part.nodes)}
        return names.get(name)

    def _build(self, aliases: Aliases) -> GraphModule:
        graph = Graph()
        arguments = {name: graph.placeholder(name) for name in ARGUMENTS}
        counts = {name: itertools.count() for name in ARGUMENTS}

        def read(name: str) -> Node:
            args = arguments[name], next(counts[name])
            return graph.call_function(operator.getitem, args)

        tensors = [read("inputs") for _ in set(aliases) - {None}]
        symbols = [read("sizes") for _ in self.taken["sizes"]]
        copies = {n: read(name) for name in ARGUMENTS[2:] for n in self.taken[name]}
        for node, index in zip(self.taken["inputs"], aliases):
            copies[node] = read("packed_data") if index is None else tensors[index]
        sizes = (symbols[s.number] if isinstance(s, Symbol) else s for s in self.sizes)

        def copy_of(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.get_attr(node.target)  # type: ignore[arg-type]
            return copies[node]

        for i, node in enumerate(self.part.nodes):
            args, kwargs = map_operands(node, copy_of, lambda _: next(sizes))
            copies[node] = graph.create_node(
                node.op, node.target, args, kwargs, _name(i)
            )
            copies[node].meta = node.meta.copy()
        graph.output([copies[node] for node in self.part.results])
        gm = GraphModule(self._root, graph, f"CompiledAutogradSegment{next(_ids)}")
        set_locals_to_steal(gm, ["inputs"])
        return gm


def _name(index: int) -> str:
    return f"node_{index}"


def share_graphs(segments: Sequence[Segment]) -> None:
    """For the segments of one backward, chooses which sizes are graph arguments."""
    by_code = defaultdict(list)
    for segment in segments:
        by_code[segment.code].append(segment)
    for code, equals in by_code.items():
        # Merge the patterns that have the same constants, so that a block does not get
        # its own graph because two of its dynamic sizes are equal by chance.
        merged: dict[Hashable, Pattern] = {}
        for sizes in dict.fromkeys(segment.sizes for segment in equals):
            key = _constants(sizes)
            merged[key] = generalize(merged.get(key, sizes), sizes)
        wanted = merged.values()
        # A known pattern that this backward still uses belongs to another block. Only
        # the other patterns are evidence that a size has changed.
        outdated = [s for s in _graphs[code] if not any(covers(s, w) for w in wanted)]
        known = list(_graphs[code])
        chosen = {}
        for sizes in wanted:
            options = [s for s in known if covers(s, sizes)]
            options = options or [generalize(s, sizes) for s in outdated] or [sizes]
            chosen[sizes] = min(options, key=_generality)
            known.append(chosen[sizes])
        for segment in equals:
            segment.use_sizes(chosen[merged[_constants(segment.sizes)]])


def _constants(sizes: Pattern) -> tuple[int | None, ...]:
    return tuple(None if isinstance(size, Symbol) else size for size in sizes)


def _generality(sizes: Pattern) -> tuple[int, int]:
    symbols = [size for size in sizes if isinstance(size, Symbol)]
    return len(symbols), len(set(symbols))
