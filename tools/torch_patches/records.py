"""What `stack` remembers of each branch that it made, in the checkout's .git."""

import json
import urllib.parse
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from .errors import Refusal
from .files import replace_file
from .git import Git


T = TypeVar("T")


@dataclass
class Record:
    start: str = ""  # the commit below the stack
    tree: str = ""  # the files at its top, unless it stopped at a conflict
    names: dict[str, str] = field(default_factory=dict)  # the patch of each subject
    trailers: dict[str, list[str]] = field(default_factory=dict)  # ghstack's, by patch
    format: int = 1


def folder(git: Git) -> Path:
    return git.internal("torch-patches")


def path(git: Git, branch: str) -> Path:
    return folder(git) / f"{urllib.parse.quote(branch, safe='')}.json"


def read_all(git: Git) -> dict[str, Record]:
    """The record of each branch. No branch's name starts with a dot."""
    files = sorted(folder(git).glob("[!.]*.json"))
    return {urllib.parse.unquote(file.stem): read(file, Record) for file in files}


def read(file: Path, kind: type[T]) -> T:
    try:
        return kind(**json.loads(file.read_bytes())) if file.exists() else kind()
    except (ValueError, TypeError):
        raise Refusal(
            f"{file} is damaged, or is from a newer torch-patches: upgrade, or move it"
        ) from None


def write(file: Path, record: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, json.dumps(asdict(record), indent=2).encode())


def log(git: Git, branch: str, record: Record) -> list[tuple[str, str | None, str]]:
    """The hash, patch and body of each commit of the stack, from the top."""
    tip = git.resolve(f"refs/heads/{branch}")
    if tip is None or not git.resolve(f"{record.start}^{{commit}}"):
        return []
    entries = git.paths("log", "--format=%H%n%s%n%b", f"{record.start}..{tip}", "--")
    commits = (entry.split("\n", 2) for entry in entries)
    return [(c, record.names.get(subject), body) for c, subject, body in commits]
