"""What compiled autograd has done, for each line of the user's code that starts a backward."""

import copy
import dataclasses
import os
from collections.abc import Hashable, Iterable, Mapping


_MAX_REASONS = 32


@dataclasses.dataclass
class Row:
    filename: str
    lineno: int
    backwards: int = 0
    fallbacks: int = 0
    captures: int = 0
    compile_seconds: float = 0.0
    # With check=True, the seconds of a call of each segment, compiled and uncompiled.
    timings: dict[int, tuple[float, float]] = dataclasses.field(default_factory=dict)
    _reasons: dict[Hashable, str] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def reasons(self) -> list[str]:
        """Why there was each later capture, each step and each fallback."""
        return list(self._reasons.values())

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.lineno}"

    def note(self, what: str, reasons: Iterable[Hashable]) -> None:
        for reason in reasons:
            if reason not in self._reasons and len(self._reasons) < _MAX_REASONS:
                self._reasons[reason] = f"{what}: {reason}".partition("\n")[0]

    def cells(self) -> dict[str, str]:
        cells = {
            "Backward at": self.place,
            "Backwards": str(self.backwards),
            "Fallbacks": str(self.fallbacks),
            "Captures": str(self.captures),
            "Compile, s": f"{self.compile_seconds:.1f}",
        }
        titles = "Compiled, ms", "Uncompiled, ms"
        for title, seconds in zip(titles, zip(*self.timings.values())):
            cells[title] = f"{1000 * sum(seconds):.2f}"
        return cells


class Report(tuple[Row, ...]):
    """A sequence of rows that prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        if not self:
            return "No backward has run under compiled autograd."
        rows = [row.cells() for row in self]
        first, *rest = titles = list(max(rows, key=len))
        widths = {t: max(len(t), *(len(r.get(t, "")) for r in rows)) for t in titles}

        def line(cells: Mapping[str, str]) -> str:
            numbers = (cells.get(title, "").rjust(widths[title]) for title in rest)
            return "  ".join([cells[first].ljust(widths[first]), *numbers]).rstrip()

        lines = [line(dict(zip(titles, titles)))]
        for row, cells in zip(self, rows):
            lines += line(cells), *(f"  - {reason}" for reason in row.reasons)
        return "\n".join(lines)


_rows: dict[tuple[str, int], Row] = {}


def row_of(line: tuple[str, int]) -> Row:
    return _rows.get(line) or _rows.setdefault(line, Row(*line))


def current() -> Report:
    """Returns copies, which later backwards do not change."""
    return Report(map(copy.deepcopy, list(_rows.values())))


def reset() -> None:
    _rows.clear()
