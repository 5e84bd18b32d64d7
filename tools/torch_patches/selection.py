"""Chooses the patches to send to PyTorch."""

from collections.abc import Sequence

from . import series
from .errors import Refusal
from .series import Patch


def select(
    patches: Sequence[Patch], names: Sequence[str], upstream: bool
) -> tuple[list[Patch], list[str]]:
    """The named patches or all, and a line about each that was wanted but cannot go."""
    if not upstream:
        return series.select(patches, names) if names else list(patches), []
    obstacles = {p.name: why for p in patches if (why := _obstacle(patches, p))}
    if names:
        wanted = series.named(patches, names)
        for name in (patch.name for patch in wanted if patch.name in obstacles):
            raise Refusal(f"{name} {obstacles[name]}: leave it out, or drop --upstream")
    else:
        wanted = [patch for patch in patches if patch.upstream == "yes"]
    chosen = series.closure(patches, [p for p in wanted if p.name not in obstacles])
    if not chosen:
        raise Refusal(
            "no patch has `Upstream: yes` and needs only such patches: drop --upstream"
        )
    left_out = [patch.name for patch in wanted if patch.name in obstacles]
    return chosen, [f"Left out {name}, which {obstacles[name]}." for name in left_out]


def _obstacle(patches: Sequence[Patch], patch: Patch) -> str | None:
    for needed in reversed(series.closure(patches, [patch])):
        if needed.upstream != "yes":
            reason = (
                needed.upstream.removeprefix("no,").strip() or "no Upstream trailer"
            )
            if needed is patch:
                return f"is not for upstream ({reason})"
            return f"needs {needed.name}, and that is not for upstream ({reason})"
    return None
