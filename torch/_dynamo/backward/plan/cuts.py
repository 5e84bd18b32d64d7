"""Chooses where to split a backward graph between the repeats of a block."""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from torch.fx import Node

from ..graph.nodes import Form, is_formula, reads_data
from .repeats import longest_repeat, Repeat


# Calling a compiled segment costs about as much time as compilation saves on this many
# gradient computations (nodes for which is_formula is true).
_FORMULAS_PER_SEGMENT = 32
# The nodes before and after the repeats are compiled too, so fewer repeats than this
# would save no compile time.
_SEGMENTS_PER_STRETCH = 3


def is_long_enough(nodes: Sequence[Node]) -> bool:
    """Whether a split could save time, if the nodes repeat."""
    return sum(map(is_formula, nodes)) >= _FORMULAS_PER_SEGMENT * _SEGMENTS_PER_STRETCH


def between_repeats(
    nodes: Sequence[Node], forms: Mapping[Node, Form], always: bool, alone: bool = True
) -> list[Node]:
    """
    Returns the nodes before which to split.

    Unless `always` is set, it splits only where that is expected to save time. `alone`
    means that `nodes` is the whole backward. With `always`, its longest repeat is then
    used however small it is, because the user asked for a split.
    """
    calls = _calls(nodes)
    tokens = [_token(call, forms) for call in calls]
    formulas = [0, *itertools.accumulate(sum(map(is_formula, c)) for c in calls)]
    crossing = _values_crossing(calls)

    cuts: list[int] = []
    pending = [(0, len(calls))]
    while pending:
        low, high = pending.pop()
        found = longest_repeat(tokens[low:high])
        if found is None:
            continue
        repeat = Repeat(low + found.start, low + found.stop, found.period)
        size = formulas[repeat.start + repeat.period] - formulas[repeat.start]
        if always:
            saved = size * (repeat.times - 1)
            if not size or (saved < _FORMULAS_PER_SEGMENT and (cuts or not alone)):
                continue
        else:
            blocks = -(-_FORMULAS_PER_SEGMENT // max(size, 1))
            repeat = repeat._replace(period=repeat.period * blocks)
            if not size or repeat.times < _SEGMENTS_PER_STRETCH:
                continue
        places = _places(repeat, crossing)
        cuts += places
        pending += [(low, places[0]), (places[-1], high)]
    return [calls[i][0] for i in sorted(set(cuts)) if 0 < i < len(calls)]


def _calls(nodes: Sequence[Node]) -> list[list[Node]]:
    """
    Groups the nodes that no split may come between. A compiled forward that is called
    once may hold all the blocks of a model, so there each op starts a group.
    """
    calls = [list(c) for _, c in itertools.groupby(nodes, lambda n: n.meta["call"])]
    functions = [{n.meta["origin"][0] for n in c if "origin" in n.meta} for c in calls]
    counts = Counter(itertools.chain.from_iterable(functions))
    groups: list[list[Node]] = []
    for call, ids in zip(calls, functions):
        # A size that depends on data would be a constant of the next segment.
        is_open = all(counts[i] == 1 for i in ids) and not any(map(reads_data, call))
        for i, node in enumerate(call):
            if i == 0 or (is_open and "origin" in node.meta and is_formula(node)):
                groups.append([])
            groups[-1].append(node)
    return groups


def _token(call: list[Node], forms: Mapping[Node, Form]) -> Hashable:
    token: list[Hashable] = []
    for form in map(forms.__getitem__, call):
        sizes = () if form.is_indexing else form.sizes
        token += form.key, *(size if type(size) is int else None for size in sizes)
    return tuple(token)


def _values_crossing(calls: list[list[Node]]) -> list[int]:
    """For a split before each call, returns how many values are live across it."""
    position = {node: i for i, call in enumerate(calls) for node in call}
    changes = [0] * (len(calls) + 2)
    for node, i in position.items():
        last = max((position.get(user, len(calls)) for user in node.users), default=i)
        changes[i + 1] += 1
        changes[last + 1] -= 1
    return list(itertools.accumulate(changes))


def _places(repeat: Repeat, crossing: list[int]) -> range:
    """
    Returns the boundaries between repeats. Among the starting points that leave at
    least two whole repeats, picks the one with the fewest values live across it.
    """
    start, stop, period = repeat
    starts = range(start, min(start + period, stop - 2 * period + 1))
    first = min(starts, key=lambda i: crossing[i + period])
    return range(first, stop + 1, period)
