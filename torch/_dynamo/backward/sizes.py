"""
Passes each distinct size to a compiled backward once, as an int.

Note [Size patterns in a compiled backward]
The engine passes every dynamic size of every node, so a batch size comes hundreds of times.
Each would be a symbol to Dynamo, with its own guards. A pattern says which of them have
always been equal, and which have always had one value. A graph is built for a pattern, and
takes one int for each of its symbols.

Sizes may be equal by chance. So each call checks its sizes against the pattern, and one
that does not fit gets a more general pattern, and a new graph.
"""

import copy
import operator
import sys
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from .. import config
from .calls import read_of


class Symbol(NamedTuple):
    """In a pattern, these are numbered in the order in which they first occur."""

    number: int


Pattern = tuple[int | Symbol, ...]


def generalize(old: Iterable[int | Symbol], new: Iterable[int | Symbol]) -> Pattern:
    """The most specific pattern that fits both."""
    symbols: dict[Hashable, Symbol] = {}
    return tuple(
        a
        if type(a) is int and a == b
        else symbols.setdefault((a, b), Symbol(len(symbols)))
        for a, b in zip(old, new, strict=True)
    )


def covers(general: Pattern, special: Pattern) -> bool:
    return generalize(general, special) == general


def first_places(pattern: Pattern) -> list[int]:
    """Where each symbol first occurs."""
    places: dict[Symbol, int] = {}
    for place, entry in enumerate(pattern):
        if isinstance(entry, Symbol):
            places.setdefault(entry, place)
    return list(places.values())


class DynamicSizes:
    """The pattern of the sizes that one captured graph reads."""

    def __init__(
        self, sizes: Sequence[int], used: Iterable[int], static: Container[int]
    ) -> None:
        """`used` indexes the engine's `sizes`. Values in `static` start as constants."""
        self._used = sorted(used)
        # Dynamo specializes on 0 and 1, and sys.maxsize is the end of an open slice.
        entries = [
            Symbol(size) if 1 < size < sys.maxsize and size not in static else size
            for size in map(sizes.__getitem__, self._used)
        ]
        self._set(generalize(entries, entries))

    def _set(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self._firsts = [self._used[place] for place in first_places(pattern)]
        constants = self._constants = list({e for e in pattern if isinstance(e, int)})
        # Where each entry's value is in the symbols' values followed by the constants.
        self._sources = [
            e.number
            if isinstance(e, Symbol)
            else len(self._firsts) + constants.index(e)
            for e in pattern
        ]
        self._last: Sequence[int] | None = None

    def distinct(self, sizes: Sequence[int]) -> list[int]:
        """The value of each symbol, after the pattern has been made to fit `sizes`."""
        values = [sizes[index] for index in self._firsts]
        if sizes != self._last:
            given = list(map(sizes.__getitem__, self._used))
            if given != list(
                map((values + self._constants).__getitem__, self._sources)
            ):
                self._set(generalize(self.pattern, given))
                return self.distinct(sizes)
            self._last = sizes
        return values


def parameter_sizes(inputs: Iterable[torch.Tensor]) -> set[int]:
    """Dynamo keeps these static, and so each size that has to equal one."""
    if not config.force_parameter_static_shapes:
        return set()
    return {n for t in inputs if isinstance(t, torch.nn.Parameter) for n in t.shape}


def entry_of(size: int | Node, pattern: Pattern) -> int | Symbol:
    """Takes a size in a captured graph: a constant, or a read of `sizes`."""
    return pattern[size.args[1]] if isinstance(size, Node) else size  # type: ignore[index]


def with_pattern(captured: GraphModule, pattern: Pattern) -> GraphModule:
    """A copy of the graph whose `sizes` has one item for each symbol."""
    graph = Graph(tracer_cls=captured.graph._tracer_cls)
    copies: dict[Node, int | Node] = {}
    reads: dict[Symbol, Node] = {}
    for node in captured.graph.nodes:
        if (read := read_of(node)) is None or read[0] != "sizes":
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif isinstance(entry := entry_of(node, pattern), int):
            copies[node] = entry
        else:
            if entry not in reads:
                args = copies[node.args[0]], entry.number
                reads[entry] = graph.create_node(
                    "call_function", operator.getitem, args, name=node.name
                )
            copies[node] = reads[entry]
    gm = GraphModule(captured, graph, type(captured).__name__)
    gm.meta = copy.copy(captured.meta)
    return gm
