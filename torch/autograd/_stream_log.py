"""
Records the streams on which autograd nodes were created.

The eager engine runs each node on the stream of its forward op. Compiled autograd runs
all nodes on the caller's stream, so it has to know whether that differs. A node does
not expose its stream to Python, but it does have a sequence number. So it is enough to
record the current sequence number whenever the stream is switched.
"""

import threading
from collections.abc import Callable

import torch


_CurrentStream = Callable[[torch.device], torch.Stream]

# For each stream that was switched away from, the sequence number that follows the last
# node created on it.
_left_at: dict[tuple[torch.Stream, _CurrentStream], int] = {}


class _Switches(threading.local):
    def __init__(self) -> None:
        # Each thread has its own sequence numbers.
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
    """
    Returns a sequence number from which on all nodes were created on the streams that
    are current now.
    """
    first = 0
    for (stream, current_stream), number in _left_at.copy().items():
        if stream != current_stream(stream.device):
            first = max(first, number)
    return first
