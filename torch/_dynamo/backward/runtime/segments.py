"""
Builds the FX graph of a segment, and shares it among all segments with the same code.

A segment's graph takes the same five arguments as a captured one. Its sizes are
constants, so a block of another width gets its own graph. If a later backward has this
code with other sizes, those that differ become arguments, as automatic dynamic shapes
would have it. See Note [Size patterns in a compiled backward]. An index that differs
between the repeats of a block, as in x[t], is an argument from the start.
"""

import functools
import itertools
import operator
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ...utils import set_locals_to_steal
from ..graph.nodes import argument_of, Form, map_operands
from ..graph.sizes import covers, entry_of, first_places, generalize, Pattern, Symbol
from ..plan.split import Part
from .compilers import CompiledGraph


ARGUMENTS = ("inputs", "sizes", "scalars", "hooks", "packed_data")

# For each value that a segment takes, its index in `inputs`. None for a non-tensor.
Aliases = tuple[int | None, ...]
_Graphs = dict[Aliases, CompiledGraph]

_ids = itertools.count()


@functools.lru_cache(maxsize=1024)
def _graphs_of(code: Hashable) -> dict[Pattern, dict[Hashable, _Graphs]]:
    """The graphs of all backwards for this code, by their sizes and their variant."""
    return {}


def reset() -> None:
    global _ids
    _graphs_of.cache_clear()
    _ids = itertools.count()


class Segment:
    def __init__(
        self,
        root: GraphModule,
        part: Part,
        forms: Mapping[Node, Form],
        pattern: Pattern,
        is_whole: bool,
    ) -> None:
        self._root, self.part, self.is_whole = root, part, is_whole
        own = {node: i for i, node in enumerate(part.nodes)}
        taken: dict[Node, int] = {}
        variant: list[Hashable] = []
        self._sizes: list[int | Node] = []
        # For each of those, whether it may be an index.
        self.is_index: list[bool] = []
        for node in part.nodes:
            form = forms[node]
            wiring = (
                own[s] if s in own else ~taken.setdefault(s, len(taken))
                for s in form.operands
            )
            variant.append((node.meta.get("has_grad"), *wiring))
            self._sizes += form.sizes
            self.is_index += [form.is_indexing] * len(form.sizes)

        # The nodes whose values go into each of the graph's arguments. Whether one of
        # the `inputs` is a tensor or None is known only at the call.
        self.taken: dict[str, list[Any]] = {name: [] for name in ARGUMENTS}
        for node in sorted(taken) if is_whole else taken:
            if node.op == "get_attr":
                variant.append(node.meta["origin"])
            else:
                variant.append(argument_of(node) or "inputs")
                self.taken[argument_of(node) or "inputs"].append(node)
        # Segments with the same code have the same list of sizes. To share a graph, they
        # must also be wired alike, and agree on which leaves have a .grad.
        self.code = tuple(forms[node].key for node in part.nodes)
        self._variant = (*variant, tuple(own[node] for node in part.results))
        entries = [entry_of(size, pattern) for size in self._sizes]
        self.use_sizes(generalize(entries, entries), {})

    def use_sizes(self, sizes: Pattern, variants: dict[Hashable, _Graphs]) -> None:
        self.sizes = sizes
        # A size that is an argument of the shared graph may be a constant in this one.
        self.taken["sizes"] = [self._sizes[place] for place in first_places(sizes)]
        self._graphs = variants.setdefault(self._variant, {})

    def graph_for(self, aliases: Aliases) -> CompiledGraph:
        graph = self._graphs.get(aliases)
        if graph is None:
            gm = self._build(aliases)
            graph = CompiledGraph(gm, self.is_whole, self._indices())
            self._graphs[aliases] = graph
        return graph

    def _indices(self) -> set[int]:
        """Returns which of the graph's `sizes` only indexing nodes take."""
        symbols = [
            (s, i) for s, i in zip(self.sizes, self.is_index) if type(s) is Symbol
        ]
        others = {symbol for symbol, is_index in symbols if not is_index}
        return {symbol.number for symbol, _ in symbols if symbol not in others}

    def _build(self, aliases: Aliases) -> GraphModule:
        graph = Graph()
        arguments = {name: graph.placeholder(name) for name in ARGUMENTS}
        # The place of each value in the graph's arguments.
        places = {
            node: (name, i)
            for name in ARGUMENTS[2:]
            for i, node in enumerate(self.taken[name])
        }
        others = itertools.count(len(self.taken["packed_data"]))
        for node, i in zip(self.taken["inputs"], aliases):
            places[node] = ("packed_data", next(others)) if i is None else ("inputs", i)

        @functools.cache
        def read(name: str, index: int) -> Node:
            return graph.call_function(operator.getitem, (arguments[name], index))

        # Dynamo frees a tensor early only if the graph has taken it out of the list.
        for index in sorted({i for i in aliases if i is not None}):
            read("inputs", index)
        sizes = iter(
            [
                read("sizes", s.number) if isinstance(s, Symbol) else s
                for s in self.sizes
            ]
        )
        copies: dict[Node, Node] = {}

        def copy_of(node: Any) -> Node:
            if node in places:
                return read(*places[node])
            if node not in copies:
                copies[node] = graph.get_attr(node.target)
            return copies[node]

        for i, node in enumerate(self.part.nodes):
            args, kwargs = map_operands(node, copy_of, lambda _: next(sizes))
            copy = graph.create_node(node.op, node.target, args, kwargs, node.name)
            copy.meta = {**node.meta, "index_in_part": i}
            copies[node] = copy
        graph.output([copies[node] for node in self.part.results])
        name = type(self._root).__name__
        if not self.is_whole:
            name = f"CompiledAutogradSegment{next(_ids)}"
        gm = GraphModule(self._root, graph, name)
        set_locals_to_steal(gm, ["inputs"])
        return gm


def share_graphs(segments: Sequence[Segment]) -> None:
    """For the segments of one backward, chooses which sizes are graph arguments."""
    by_code = defaultdict(list)
    for segment in segments:
        by_code[segment.code].append(segment)
    for code, equals in by_code.items():
        graphs = _graphs_of(code)
        # Merge the patterns that have the same constants, so that a block does not get
        # its own graph because two of its dynamic sizes are equal by chance.
        merged: dict[Hashable, Pattern] = {}
        is_index = equals[0].is_index
        for sizes in dict.fromkeys(segment.sizes for segment in equals):
            key = _constants(sizes, is_index)
            merged[key] = generalize(merged.get(key, sizes), sizes)
        wanted = merged.values()
        # A known pattern that this backward still uses belongs to another block. Only
        # the other patterns are evidence that a size has changed.
        outdated = [s for s in graphs if not any(covers(s, w) for w in wanted)]
        known = list(graphs)
        chosen = {}
        for sizes in wanted:
            options = [s for s in known if covers(s, sizes)]
            options = options or [generalize(s, sizes) for s in outdated] or [sizes]
            chosen[sizes] = min(options, key=_generality)
            known.append(chosen[sizes])
        for segment in equals:
            sizes = chosen[merged[_constants(segment.sizes, is_index)]]
            segment.use_sizes(sizes, graphs.setdefault(sizes, {}))


def _constants(sizes: Pattern, is_index: Sequence[bool]) -> tuple[int | None, ...]:
    # sys.maxsize is the end of an open slice.
    return tuple(
        None if isinstance(size, Symbol) or (may_vary and size < sys.maxsize) else size
        for size, may_vary in zip(sizes, is_index)
    )


def _generality(sizes: Pattern) -> tuple[int, int]:
    symbols = [size for size in sizes if isinstance(size, Symbol)]
    return len(symbols), len(set(symbols))
