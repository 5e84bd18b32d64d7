"""Finds the repeating runs in a sequence, in about linear time."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple


_CANDIDATES = 6


class Repeat(NamedTuple):
    """Each item in [start + period, stop) equals the item `period` places earlier."""

    start: int
    stop: int
    period: int

    @property
    def times(self) -> int:
        return (self.stop - self.start) // self.period


def longest_repeat(items: Sequence[Hashable]) -> Repeat | None:
    """
    Among the runs that contain a block at least twice, returns the one with the most
    items after its first block.
    """
    numbers: dict[Hashable, int] = {}
    ids = [numbers.setdefault(item, len(numbers)) for item in items]
    repeats = [_longest_with_period(ids, period) for period in _likely_periods(ids)]
    return max(
        (repeat for repeat in repeats if repeat.times >= 2),
        key=lambda repeat: (repeat.times - 1) * repeat.period,
        default=None,
    )


def _likely_periods(ids: list[int]) -> list[int]:
    """Guesses periods from the distances between equal items, or windows of items."""
    gaps: Counter[int] = Counter()
    for width in (1, 8):
        last: dict[tuple[int, ...], int] = {}
        for i in range(len(ids) - width + 1):
            window = tuple(ids[i : i + width])
            if window in last:
                gaps[i - last[window]] += 1
            last[window] = i
    # A short pattern inside a long block repeats more often than the block does, but
    # covers fewer items. So rank the distances in both ways.
    covered = Counter({gap: gap * count for gap, count in gaps.items() if count > 1})
    best = gaps.most_common(_CANDIDATES) + covered.most_common(_CANDIDATES)
    return sorted({gap for gap, _ in best})


def _longest_with_period(ids: list[int], period: int) -> Repeat:
    best, start = Repeat(0, 0, period), 0
    for i in range(len(ids) - period):
        if ids[i] != ids[i + period]:
            start = i + 1
        elif i + 1 + period - start > best.stop - best.start:
            best = Repeat(start, i + 1 + period, period)
    return best
