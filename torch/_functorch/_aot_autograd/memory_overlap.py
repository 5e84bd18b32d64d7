"""Decides whether strided tensors on one storage have a byte in common."""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple


class Footprint(NamedTuple):
    """The bytes `start + sum(stride * i)`, for each 0 <= i <= last of each step."""

    start: int
    steps: tuple[tuple[int, int], ...]  # (stride, last)
    end: int  # one past the last byte, or `start` if the tensor is empty

    @staticmethod
    def of(
        size: tuple[int, ...], stride: tuple[int, ...], offset: int, itemsize: int
    ) -> "Footprint":
        start = offset * itemsize
        if 0 in size:
            return Footprint(start, (), start)
        steps = [(s * itemsize, n - 1) for n, s in zip(size, stride) if s and n > 1]
        steps.append((1, itemsize - 1))
        return Footprint(start, tuple(steps), start + 1 + sum(s * n for s, n in steps))

    def moved(self, distance: int) -> "Footprint":
        return Footprint(self.start + distance, self.steps, self.end + distance)


def find_overlapping(footprints: Mapping[int, Footprint]) -> set[int]:
    """The keys of the footprints that overlap another. Linear for a flat buffer."""
    found: set[int] = set()
    unfinished: list[tuple[int, Footprint]] = []
    for key, this in sorted(footprints.items(), key=lambda item: item[1].start):
        if this.start == this.end:
            continue
        unfinished = [item for item in unfinished if item[1].end > this.start]
        for other_key, other in unfinished:
            if not (key in found and other_key in found) and _overlap(other, this):
                found.update((key, other_key))
        unfinished.append((key, this))
    return found


# The search is NP-complete, but slices of a dense tensor take a few tries for each dim.
_MAX_TRIES = 1000


def _overlap(a: Footprint, b: Footprint) -> bool:
    # Walk up from the first byte of a, and down from the last byte of b. They meet if
    # the steps of both can add up to the distance between those bytes.
    lasts: dict[int, int] = collections.Counter()
    for stride, last in (*a.steps, *b.steps):
        lasts[stride] += last
    tries = 0

    def can_cover(distance: int, steps: list[tuple[int, int]]) -> bool:
        nonlocal tries
        tries += 1
        if distance == 0 or tries > _MAX_TRIES:
            return True
        if not steps or distance % math.gcd(*(stride for stride, _ in steps)):
            return False
        (stride, last), *rest = steps
        fewest = max(0, -((sum(s * n for s, n in rest) - distance) // stride))
        counts = range(fewest, min(last, distance // stride) + 1)
        return any(can_cover(distance - n * stride, rest) for n in counts)

    return can_cover(b.end - 1 - a.start, sorted(lasts.items(), reverse=True))
