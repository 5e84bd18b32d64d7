"""Shows on a terminal that a backward is being compiled, in a line that it then clears."""

import os
import shutil
import sys
import threading
import time

import torch


_SHOWN_AFTER_SECONDS = 2.0
_UPDATE_SECONDS = 0.25


def is_wanted() -> bool:
    if not torch.compiler.config.compiled_autograd_progress:
        return False
    dist = torch.distributed
    if dist.is_available() and dist.is_initialized():
        is_first = dist.get_rank() == 0
    else:
        is_first = os.environ.get("RANK", "0") == "0"
    return is_first and getattr(sys.stderr, "isatty", bool)()


class ProgressLine(threading.Thread):
    """A thread, since the compiler does not return to the backward until it is done."""

    def __init__(self, place: str, seconds: float) -> None:
        """`seconds` have already gone into earlier compiles for the same backward."""
        super().__init__(name="compiled autograd's progress", daemon=True)
        self._place, self._zero = place, time.perf_counter() - seconds
        self._stream, self._is_done = sys.stderr, threading.Event()

    def run(self) -> None:
        shown = ""
        while not self._is_done.wait(_UPDATE_SECONDS):
            seconds = time.perf_counter() - self._zero
            if seconds > _SHOWN_AFTER_SECONDS:
                text = f"Compiling the backward at {self._place}: {seconds:.0f} s"
                # A line that wraps could not be cleared.
                shown = text[: shutil.get_terminal_size().columns - 1]
                print(f"\r{shown}", end="", file=self._stream, flush=True)
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=self._stream, flush=True)

    def clear(self) -> None:
        self._is_done.set()
        self.join()
