"""Measures how long a backward spends in captures and compiles."""

import contextlib
import time
from collections.abc import Generator

from ..report import Row
from . import progress


class Stopwatch:
    """One outermost backward has one. It adds its time to the row of the report."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self._start: float | None = None
        self._seconds_before = row.compile_seconds
        self._line: progress.ProgressLine | None = None

    def start(self) -> None:
        if self._start is None:
            self._start = time.perf_counter()
            if progress.is_wanted():
                seconds = self._row.compile_seconds - self._seconds_before
                line = progress.ProgressLine(self._row.place, seconds)
                line.start()
                self._line = line

    def stop(self) -> None:
        start, self._start = self._start, None
        if start is not None:
            self._row.compile_seconds += time.perf_counter() - start
        # Now, because a step may be about to print.
        line, self._line = self._line, None
        if line is not None:
            line.clear()

    @contextlib.contextmanager
    def running(self) -> Generator[None]:
        is_outermost = self._start is None
        try:
            self.start()
            yield
        finally:
            if is_outermost:
                self.stop()
