"""Draws the README's chart from the figures that step_speed.py has saved."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from step_figures import Figures, load, Row


T = TypeVar("T")
# By workload, then by variant
Table = Mapping[str, Mapping[str, T]]

CHART = Path(__file__).parents[1] / "docs/training.svg"
STYLES = {
    "torch.compile": ("torch.compile", "#7fa6cc"),
    "Each block": ("torch.compile of each block", "#2f6399"),
    "Stock": ("Stock compiled autograd", "#6b7785"),
    "Series": ("With the series", "#ee4c2c"),
    "Series, dynamic=True": ("With the series, dynamic=True", "#f0a030"),
    "Series, blocks too": ("With the series and compiled blocks", "#b05fa8"),
    "Series, forward too": ("With the series and torch.compile", "#96230f"),
}


def _bars(
    axes: Axes,
    table: Table[T],
    bar: Callable[[T], tuple[float | None, str]],
    alpha: float = 1,
) -> None:
    """A group for each workload. `bar` gives the length and the label of an entry."""
    top, middles = 0, []
    for entries in table.values():
        for n, variant in enumerate(v for v in STYLES if v in entries):
            length, label = bar(entries[variant])
            name, color = STYLES[variant]
            if label and length is None:
                label = f"{name}: {label}"
            bars = axes.barh(top + n, length or 0, 0.9, color=color, alpha=alpha)
            ground = {"color": "white", "pad": 0}
            axes.bar_label(bars, [label], padding=3, fontsize=8, bbox=ground)
        middles.append(top + (len(entries) - 1) / 2)
        top += len(entries) + 1
    names = ["\n".join(workload.rsplit(", ", 1)) for workload in table]
    axes.set_yticks(middles, names, fontsize=9)
    axes.set_ylim(top - 1, -1)
    axes.spines[["top", "right"]].set_visible(False)


def _times(axes: Axes, table: Table[float | str], title: str) -> None:
    _bars(axes, table, lambda t: (None, t) if isinstance(t, str) else (t, f"{t:.2f}"))
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
    axes.margins(x=0.12)
    axes.set_title(title, fontsize=10)


def _figure(table: Table[object]) -> Figure:
    slots = sum(len(entries) + 1 for entries in table.values())
    figure = Figure(figsize=(9, 1.8 + 0.15 * slots), layout="constrained")
    handles = [
        Patch(label=label, color=color)
        for variant, (label, color) in STYLES.items()
        if any(variant in entries for entries in table.values())
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _save(figure: Figure, path: Path) -> None:
    """The same figures give the same file."""
    with matplotlib.rc_context({"svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_backwards(times: Table[float | str], path: Path) -> None:
    """Takes each workload's time for each variant, or the reason why it has none."""
    figure = _figure(times)
    _times(figure.subplots(), times, "A backward's time over eager's (less is better)")
    _save(figure, path)


def _step(row: Row) -> float | str:
    return "wrong gradients" if row.right is False else row.step or row.problem


def _seconds(value: float) -> str:
    return f"{value:.{0 if value >= 10 else 1}f}"


def _cold(row: Row) -> tuple[float | None, str]:
    if row.cold is None:
        return None, row.problem
    warm = row.problem if row.warm is None else _seconds(row.warm)
    return row.cold, f"{_seconds(row.cold)}, then {warm}"


def draw_steps(figures: Figures, path: Path) -> None:
    figure = _figure(figures)
    left, middle, right = figure.subplots(1, 3, sharey=True)
    steps = {w: {v: _step(r) for v, r in rows.items()} for w, rows in figures.items()}
    _times(left, steps, "A step's time over eager's\n(forward and backward)")
    peaks = {
        w: {v: r.memory or "" for v, r in rows.items()} for w, rows in figures.items()
    }
    _times(middle, peaks, "Its peak memory over eager's\n(without the weights)")
    _bars(right, figures, _cold, alpha=0.4)
    _bars(right, figures, lambda row: (row.warm, ""))
    right.margins(x=0.4)
    right.set_title(
        "Seconds until the first step is done\n(pale: empty cache; solid: next start)",
        fontsize=10,
    )
    _save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the file of step_speed.py --json")
    parser.add_argument("--chart", type=Path, default=CHART, help="an SVG or a PNG")
    parser.add_argument("--workloads", nargs="+", help="by default, all in the file")
    args = parser.parse_args()
    figures = load(args.json)
    workloads = args.workloads or list(figures)
    if missing := [workload for workload in workloads if workload not in figures]:
        parser.error(f"{args.json} has no {missing[0]!r}; it has {list(figures)}")
    draw_steps({workload: figures[workload] for workload in workloads}, args.chart)


if __name__ == "__main__":
    main()
