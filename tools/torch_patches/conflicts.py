"""Three-way merges of a file, and the files that say how each conflict is resolved."""

import difflib
import hashlib
import io
import re
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from .apply import applied
from .errors import Refusal
from .git import Git, GitError


# git's own markers are seven characters long, as a line of reStructuredText may be.
_SIZE = 25
_MARKED = re.compile(
    rf"^<{{{_SIZE}}} .*?\n(.*?)^\|{{{_SIZE}}} .*?\n(.*?)"
    rf"^={{{_SIZE}}}\n(.*?)^>{{{_SIZE}}} .*?\n",
    re.M | re.S,
)
MARKER = re.compile(rb"^(<{7}|\|{7}|>{7}) ", re.M)


@dataclass(frozen=True)
class Conflict:
    """Lines that are to change from `before` to `after`, but that are `found`."""

    path: str
    before: str
    after: str
    found: str

    @property
    def name(self) -> str:
        """Of the file that resolves it. A change to any side gives another name."""
        sides = repr((self.path, self.before, self.after, self.found))
        digest = hashlib.sha256(sides.encode()).hexdigest()[:8]
        return f"{PurePosixPath(self.path).stem}-{digest}.diff"

    def marked(self) -> str:
        return (
            f"<<<<<<< this release\n{self.found}"
            f"||||||| before the change\n{self.before}"
            f"=======\n{self.after}>>>>>>> after the change\n"
        )

    def record(self, resolved: str) -> str:
        """The text of its file: the change as it was, then the change as it is here."""
        change = "".join(self._diff(self.before, self.after)[2:])
        here = "".join(self._diff(self.found, resolved))
        return (
            f"This change to {self.path} does not merge:\n\n"
            f"{textwrap.indent(change, '    ')}\n"
            + (f"Here it becomes:\n\n{here}" if here else "Here it is dropped.\n")
        )

    def resolve(self, record: str) -> str:
        if "\n--- a/" not in record:
            return self.found
        try:
            files = applied({self.path: self.found.encode()}, record, self.name)
        except GitError as error:
            raise Refusal(
                f"{self.name} does not apply ({error.cause}): restore it, or delete it "
                "and resolve its conflict again"
            ) from None
        return (files[self.path] or b"").decode()

    def _diff(self, old: str, new: str) -> list[str]:
        names = f"a/{self.path}", f"b/{self.path}"
        return list(difflib.unified_diff(_lines(old), _lines(new), *names))


# A merged file: text that merged cleanly, with the conflicts in between.
Merged = list[str | Conflict]


def merge(path: str, before: str, after: str, found: str) -> Merged:
    """Makes the change from `before` to `after` in `found`."""
    if before == found:
        return [after]
    with tempfile.TemporaryDirectory() as scratch:
        sides = {"found": found, "before": before, "after": after}
        for name, text in sides.items():
            Path(scratch, name).write_bytes(text.encode())
        command = "merge-file", "--stdout", "--diff3", f"--marker-size={_SIZE}", *sides
        # It exits with the number of conflicts.
        output = Git.plain(Path(scratch)).raw(*command, status=range(128)).decode()
    text, *rest = _MARKED.split(output)
    merged: Merged = [text]
    for found, before, after, text in zip(*[iter(rest)] * 4):
        merged += [Conflict(path, before, after, found), text]
    return merged


def join(merged: Merged, records: Mapping[str, str]) -> str:
    """The file, with markers around each conflict that no record resolves."""

    def text(part: str | Conflict) -> str:
        if isinstance(part, str):
            return part
        record = records.get(part.name)
        return part.marked() if record is None else part.resolve(record)

    return "".join(map(text, merged))


def among(merged: Sequence[str | Conflict]) -> list[Conflict]:
    return [part for part in merged if isinstance(part, Conflict)]


def learn(merged: Merged, edited: str) -> dict[str, str]:
    """The record of each conflict, from the file as someone has resolved it.

    A conflict's place is what lies between the unchanged lines around it. If those were
    edited too, this may be a little off, and adapt.patch makes up the difference.
    """
    old: list[str | Conflict] = []
    for part in merged:
        old += _lines(part) if isinstance(part, str) else [part]
    new = _lines(edited)
    records = {}
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for _, i, j, k, m in matcher.get_opcodes() if among(merged) else ():
        text = "".join(new[k:m])
        for conflict in among(old[i:j]):
            records.setdefault(conflict.name, conflict.record(text))
            text = ""
    return records


def _lines(text: str) -> list[str]:
    """As git splits them: str.splitlines also splits at a form feed."""
    return io.StringIO(text, newline="\n").readlines()
