"""
Remembers the streams on which autograd nodes were made.

The eager engine runs each node on the stream of its forward. Compiled autograd runs all on
the caller's, and has to know if that differs. A node does not show its stream to Python, but
it has a sequence number, so it is enough to note that number when the stream is switched.
"""

import threading
from collections.abc import Callable

import torch


_CurrentStream = Callable[[torch.device], torch.Stream]

# For each stream that was left: the sequence number after the last node made on it.
_left_at: dict[tuple[torch.Stream, _CurrentStream], int] = {}


class _Switches(threading.local):
    def __init__(self) -> None:
        # Sequence numbers are counted by each thread.
        self.last: dict[torch.device, int] = {}


_switches = _Switches()


def note_switch(device: torch.device, current_stream: _CurrentStream) -> None:
    """To be called before the current stream of `device` is changed."""
    number = torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]
    if number != _switches.last.get(device, 0):
        _switches.last[device] = number
        key = current_stream(device), current_stream
        _left_at[key] = max(number, _left_at.get(key, 0))


def first_on_current_streams() -> int:
    """Nodes from this sequence number on were made on the streams that are current now."""
    first = 0
    for (stream, current_stream), number in _left_at.copy().items():
        if stream != current_stream(stream.device):
            first = max(first, number)
    return first
