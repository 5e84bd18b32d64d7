"""What `import torch` gives in this environment."""

import contextlib
import itertools
import textwrap
from pathlib import Path
from typing import Any

from . import commits, install, overlay, ports, series
from .errors import Refusal
from .git import Git


def collect() -> dict[str, Any]:
    note = overlay.why_off()
    state = None if note else overlay.manifest()
    version = state["version"] if state else _installed()
    found = ports.find(version)
    port = found or ports.Port()
    if state is None:
        listed = overlay.contents(port, series.read())
        if found is None:
            note = f"{note}, and torch {version} is not supported"
    elif state["series"] is not None:
        # A manifest of the base may be from before there were ports.
        listed = {key: state.get(key, []) for key in ("patches", *port.lacks())}
        if found is None or state["series"] != port.digest(series.read()):
            note = "the series has changed since: `torch-patches enable` updates it"
    else:
        note = "this is the work tree, so edits are live"
        if port.folder is None:
            log = commits.log(Git(Path(state["tree"])), "HEAD")
            patches = [{"name": name, "subject": text} for _, name, text, _ in log]
            listed = {"patches": patches, **port.lacks()}
        else:
            listed = overlay.contents(port, series.read())
    return {
        "enabled": state is not None,
        "base": version.partition("+")[0] if state or found else series.BASE,
        "tree": state and state["tree"],
        "note": note,
        "supported": ports.releases(),
        **listed,
    }


def describe(status: dict[str, Any]) -> str:
    note = f" ({status['note']})" if status["note"] else ""
    lines = [
        f"series:  {'on' if status['enabled'] else 'off'}{note}",
        f"base:    torch {status['base']}",
        *([f"tree:    {status['tree']}"] if status["tree"] else []),
        f"fits:    torch {', '.join(status['supported'])}",
        "patches:",
        *(f"  {patch['name']}: {patch['subject']}" for patch in status["patches"]),
        *_with_reasons("left out on this release:", status["left_out"]),
        *_with_reasons("tests that cannot pass on it:", status["failing_tests"]),
    ]
    return "\n".join(lines)


def _installed() -> str:
    with contextlib.suppress(Refusal):
        return install.find().version
    return series.BASE


def _with_reasons(title: str, entries: list[dict[str, str]]) -> list[str]:
    lines = [title] if entries else []
    for reason, group in itertools.groupby(entries, lambda entry: entry["reason"]):
        lines += [f"  {entry['name']}" for entry in group]
        lines.append(textwrap.indent(textwrap.fill(reason, 82), " " * 6))
    return lines
