"""The work tree of a port: the release's sources with the series on them, to edit.

The tag `saved` has the files as `port` wrote them. .git/port.json has the merge that they
came from, so that edits are still read correctly after the series has moved on.
"""

import hashlib
import shutil
from dataclasses import astuple, dataclass, field
from pathlib import Path, PurePosixPath

from . import conflicts, records, series, worktree
from .apply import Files
from .errors import Refusal
from .files import write_all
from .git import Git
from .install import Install
from .port_inputs import Inputs, Merge
from .ports import Port


@dataclass
class _State:
    # Each conflict is the list of its fields.
    merge: dict[str, list[str | list[str]]] = field(default_factory=dict)
    inputs: str = (
        ""  # a digest of the port's files in the checkout, as the tree has them
    )
    format: int = 1


def path(port: Port) -> Path:
    return series.ROOT / f"worktree-{PurePosixPath(str(port.folder)).name}"


class PortTree:
    def __init__(self, port: Port, stock: Install) -> None:
        self.port, self.stock, self.path = port, stock, path(port)
        self.git = Git.at(self.path, self.path / ".git").neutral()
        self._state = self.path / ".git/port.json"
        self._base = worktree.base_tag(stock.release)

    def exists(self) -> bool:
        return self._state.exists()

    def advice(self) -> str:
        return (
            f"in {self.path}, resolve the conflict markers and delete each .rej file "
            "once its change is made, then run `make port` again"
        )

    def edits(self) -> Files:
        """The changes to the port's folder that store what was edited here."""
        if not self.exists() or not self._changed(worktree.SAVED):
            return {}
        state, old = records.read(self._state, _State), Inputs.read(self.port)
        merge: Merge = {
            name: [p if isinstance(p, str) else conflicts.Conflict(*p) for p in parts]
            for name, parts in state.merge.items()
        }
        edited = {
            name: self._read(name) for name in {*merge, *self._changed(self._base)}
        }
        for name, content in sorted(edited.items()):
            if content and (name.endswith(".rej") or conflicts.MARKER.search(content)):
                raise Refusal(f"{name} is not resolved yet: {self.advice()}")
        new = old.learned(merge, self.stock, edited)
        if state.inputs != _digest(old) and new != old:
            raise Refusal(
                f"{self.port.folder} changed in the checkout, and {self.path} has edits: "
                "`git stash -u` them there, run `make port`, then `git stash pop`"
            )
        return dict.fromkeys(old.stored()) | new.stored()

    def update(self, merge: Merge, files: Files) -> None:
        """Makes the tree hold these files. Its edits must have been stored."""
        if not self.exists():
            self._create()
        stale = {name: self.stock.read(name) for name in self._changed(self._base)}
        wanted = stale | files
        write_all(
            self.path, {p: new for p, new in wanted.items() if self._read(p) != new}
        )
        self.git("add", "--all")
        tree = self.git("write-tree")
        commit = self.git("commit-tree", tree, "-p", self._base, stdin="The series\n")
        for name in ("HEAD", worktree.SAVED):
            self.git("update-ref", name, commit)
        parts = {
            name: [p if isinstance(p, str) else list(astuple(p)) for p in merged]
            for name, merged in merge.items()
        }
        records.write(self._state, _State(parts, _digest(Inputs.read(self.port))))

    def remember_inputs(self) -> None:
        if self.exists():
            state = records.read(self._state, _State)
            state.inputs = _digest(Inputs.read(self.port))
            records.write(self._state, state)

    def _create(self) -> None:
        if self.path.exists():
            raise Refusal(
                f"{self.path} is in the way of a work tree: move it elsewhere"
            )
        partial = self.path.with_name(f"{self.path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            git = worktree.init(partial, self.stock)
            git("update-ref", worktree.SAVED, "HEAD")
            records.write(partial / ".git/port.json", _State())
            partial.rename(self.path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _changed(self, revision: str) -> list[str]:
        tracked = self.git.paths("diff", "--name-only", "--no-renames", revision, "--")
        untracked = self.git.paths("ls-files", "--others", "--exclude-standard")
        return [p for p in tracked + untracked if p.startswith(("torch/", "test/"))]

    def _read(self, name: str) -> bytes | None:
        file = self.path / name
        return file.read_bytes().replace(b"\r\n", b"\n") if file.exists() else None


def _digest(inputs: Inputs) -> str:
    return hashlib.sha256(repr(sorted(inputs.stored().items())).encode()).hexdigest()
