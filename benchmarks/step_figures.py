"""What step_speed.py measures, and the file that keeps it."""

import dataclasses
import json
from pathlib import Path


@dataclasses.dataclass
class Row:
    # Why figures are missing, or are not those of compiled code
    problem: str = ""
    # Seconds until the first step of each length is done
    cold: float | None = None
    warm: float | None = None
    # Steady times over eager's
    step: float | None = None
    backward: float | None = None
    graphs: int | None = None
    # Whether the gradients are eager's. None if they cannot be compared.
    right: bool | None = None
    # The most that a step allocates at one time, over eager's
    memory: float | None = None


# By workload, then by variant
Figures = dict[str, dict[str, Row]]


def save(figures: Figures, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures, indent=2, default=dataclasses.asdict) + "\n")


def load(path: Path) -> Figures:
    return {
        workload: {variant: Row(**row) for variant, row in rows.items()}
        for workload, rows in json.loads(path.read_text()).items()
    }
