"""
Records the streams on which autograd nodes were created.

The eager engine runs each node on the stream of its forward op. Compiled autograd runs
all nodes on the caller's stream, so it has to know whether that differs. A node does
not expose its stream to Python, but it does have a sequence number. So it is enough to
record the current sequence number whenever the stream is switched.
"""

import bisect
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch


_CurrentStream = Callable[[torch.device], torch.Stream]
_MAX_SPANS = 512

# For each stream that was switched away from, the spans of sequence numbers that were
# taken on it. Not each of them belongs to a node: Function.apply() always takes one.
_spans: dict[tuple[torch.Stream, _CurrentStream], deque[tuple[int, int]]] = {}


class _Switches(threading.local):
    def __init__(self) -> None:
        # Each thread has its own sequence numbers.
        self.last: dict[torch.device, int] = {}


_switches = _Switches()


def note_switch(device: torch.device, current_stream: _CurrentStream) -> None:
    """To be called before the current stream of `device` is changed."""
    start = _switches.last.get(device, 0)
    stop = torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]
    if stop != start:
        _switches.last[device] = stop
        spans = _spans.setdefault((current_stream(device), current_stream), deque())
        spans.append((start, stop))
        if len(spans) > _MAX_SPANS:  # the oldest two become one, with their gap
            oldest = spans[0] + spans[1]
            spans[1] = min(oldest), max(oldest)
            spans.popleft()


def on_other_streams() -> list[tuple[int, int]]:
    """Returns the spans of the streams that are not current now."""
    return [
        span
        for (stream, current_stream), spans in _spans.copy().items()
        if stream != current_stream(stream.device)
        for span in spans.copy()
    ]


def any_within(spans: Iterable[tuple[int, int]], nodes: Iterable[Any]) -> bool:
    ordered = sorted(node._sequence_nr() for node in nodes)
    return any(
        bisect.bisect_left(ordered, start) < bisect.bisect_left(ordered, stop)
        for start, stop in spans
    )
