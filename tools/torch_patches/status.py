"""What `import torch` gives in this environment."""

from pathlib import Path
from typing import Any

from . import commits, overlay, series
from .git import Git


def collect() -> dict[str, Any]:
    note = overlay.why_off()
    state = None if note else overlay.manifest()
    if state is None:
        patches = [{"name": p.name, "subject": p.subject} for p in series.read()]
    elif state["series"] is None:
        note = "this is the work tree, so edits are live"
        log = commits.log(Git(Path(state["tree"])), "HEAD")
        patches = [{"name": name, "subject": subject} for _, name, subject, _ in log]
    else:
        patches = state["patches"]
        if state["series"] != series.digest(series.read()):
            note = "the series has changed since: `torch-patches enable` updates it"
    return {
        "enabled": state is not None,
        "base": state["version"].partition("+")[0] if state else series.BASE,
        "tree": state and state["tree"],
        "note": note,
        "patches": patches,
    }


def describe(status: dict[str, Any]) -> str:
    note = f" ({status['note']})" if status["note"] else ""
    lines = [
        f"series:  {'on' if status['enabled'] else 'off'}{note}",
        f"base:    torch {status['base']}",
        *([f"tree:    {status['tree']}"] if status["tree"] else []),
        "patches:",
        *(f"  {patch['name']}: {patch['subject']}" for patch in status["patches"]),
    ]
    return "\n".join(lines)
