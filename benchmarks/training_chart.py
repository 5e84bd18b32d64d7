"""Draws the times of training_speed.py."""

from pathlib import Path

from matplotlib.figure import Figure


STYLES = {
    "torch.compile": ("torch.compile, forward too", "#b8c4d0"),
    "Stock": ("Stock compiled autograd", "#6b7785"),
    "Series": ("With the series", "#ee4c2c"),
}


def draw(times: dict[str, dict[str, float | str]], path: Path) -> None:
    """Takes each workload's time for each variant, or the reason why it has none."""
    figure = Figure(figsize=(8, 1.2 + 0.55 * len(times)), layout="constrained")
    axes = figure.subplots()
    variants = list(next(iter(times.values())))
    height = 0.8 / len(variants)
    for n, variant in enumerate(variants):
        values = [row[variant] for row in times.values()]
        places = [i - 0.4 + (n + 0.5) * height for i in range(len(times))]
        label, color = STYLES[variant]
        lengths = [0 if isinstance(v, str) else v for v in values]
        bars = axes.barh(places, lengths, height, label=label, color=color)
        texts = [v if isinstance(v, str) else f"{v:.2f}" for v in values]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.set_xlabel("Time of a backward over eager's (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(variants), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
