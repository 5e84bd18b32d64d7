"""
Passes each distinct dynamic size to a compiled backward once, as an int.

Note [Size patterns in a compiled backward]
The engine passes every dynamic size of every node, so the batch size is passed hundreds
of times. Dynamo would create a symbol and guards for each one. A pattern has one entry
per size: an int if that size has always had that value, and otherwise a Symbol, which
it shares with the sizes that it has always equaled. For example, the sizes (8, 3, 8)
and (5, 3, 5) both fit (Symbol(0), 3, Symbol(0)). A graph is built for one pattern, and
takes one int for each distinct Symbol.

Sizes may be equal by chance. So each call checks its sizes against the pattern. If they
do not fit, the pattern is generalized and a new graph is built.
"""

import sys
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ... import config


class Symbol(NamedTuple):
    """A dynamic size. In a pattern, symbols are numbered by first occurrence."""

    number: int


Pattern = tuple[int | Symbol, ...]


def generalize(old: Iterable[int | Symbol], new: Iterable[int | Symbol]) -> Pattern:
    """Returns the most specific pattern that both arguments fit."""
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
    """Returns the index of the first occurrence of each symbol."""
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
        """
        `used` holds the indices into the engine's `sizes` that the graph reads. A size
        whose value is in `static` starts as a constant.
        """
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
        # For each entry of the pattern, its index in (symbol values + constants).
        self._sources = [
            e.number
            if isinstance(e, Symbol)
            else len(self._firsts) + constants.index(e)
            for e in pattern
        ]
        self._last: Sequence[int] | None = None

    def distinct(self, sizes: Sequence[int]) -> list[int]:
        """Generalizes the pattern to fit `sizes`, and returns each symbol's value."""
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
    """
    Returns the sizes of all parameters among the inputs. Dynamo keeps these static, and
    therefore also any size that has to equal one of them.
    """
    if not config.force_parameter_static_shapes:
        return set()
    return {n for t in inputs if isinstance(t, torch.nn.Parameter) for n in t.shape}


def entry_of(size: int | Node, pattern: Pattern) -> int | Symbol:
    """
    Returns the pattern entry for a size in a captured graph, which is either a constant
    or a node that reads `sizes`.
    """
    return pattern[size.args[1]] if isinstance(size, Node) else size  # type: ignore[index]
