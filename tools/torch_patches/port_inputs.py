"""What a person contributes to a port: resolved conflicts, and other adaptations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from . import conflicts, series
from .apply import applied, diff_paths, difference, Files, partly_applied
from .git import GitError
from .install import Install
from .ports import Port


Merge = dict[str, conflicts.Merged]


@dataclass(frozen=True)
class Inputs:
    port: Port
    records: Mapping[str, str]  # the files in resolved/, by name
    adapt: str  # any text, then a diff

    @classmethod
    def read(cls, port: Port) -> "Inputs":
        paths = sorted(series.ROOT.glob(f"{port.folder}/resolved/[!.]*"))
        records = {p.name: _read(f"{port.folder}/resolved/{p.name}") for p in paths}
        return cls(port, records, _read(f"{port.folder}/adapt.patch"))

    def stored(self) -> Files:
        folder = self.port.folder
        texts = {f"{folder}/resolved/{n}": text for n, text in self.records.items()}
        texts[f"{folder}/adapt.patch"] = self.adapt
        return {path: text.encode() or None for path, text in texts.items()}

    def unused(self, merge: Merge) -> list[str]:
        names = self.records.keys() - {conflict.name for conflict in _conflicts(merge)}
        return [f"{self.port.folder}/resolved/{name}" for name in sorted(names)]

    def build(self, merge: Merge, stock: Install) -> tuple[Files, str | None]:
        """The series' files on the release, and what is left for a person to do."""
        files = _joined(merge, self.records, stock)
        new = [c.path for c in _conflicts(merge) if c.name not in self.records]
        obstacles = []
        if new:
            obstacles.append(f"has a new conflict in {', '.join(dict.fromkeys(new))}")
        if diff := _split(self.adapt)[1]:
            source = f"{self.port.folder}/adapt.patch"
            files = {
                path: stock.read(path) for path in diff_paths(diff, source)
            } | files
            try:
                files = applied(files, diff, source)
            except GitError:
                files, rejected = partly_applied(files, diff, source)
                obstacles += [f"has an adapt.patch that misses {', '.join(rejected)}"]
        return files, ", and ".join(obstacles) or None

    def learned(self, merge: Merge, stock: Install, edited: Files) -> "Inputs":
        """The inputs with which `build` gives the files in `edited`."""
        records = {}
        for path, merged in merge.items():
            records |= conflicts.learn(merged, (edited[path] or b"").decode())
        start = {path: stock.read(path) for path in edited}
        diff = difference(start | _joined(merge, records, stock), edited)
        # The names of the blobs would change with every fix to these files.
        diff = re.sub(r"^index .*\n", "", diff, flags=re.M)
        return Inputs(self.port, records, _split(self.adapt)[0] + diff)


def _joined(merge: Merge, records: Mapping[str, str], stock: Install) -> Files:
    # A file that the release lacks merges as an empty one.
    return {
        path: conflicts.join(merged, records).encode()
        or (None if stock.read(path) != b"" else b"")
        for path, merged in merge.items()
    }


def _conflicts(merge: Merge) -> list[conflicts.Conflict]:
    return [found for merged in merge.values() for found in conflicts.among(merged)]


def _split(adapt: str) -> tuple[str, str]:
    text, *diff = re.split(r"^(?=diff --git )", adapt, maxsplit=1, flags=re.M)
    return text, "".join(diff)


def _read(path: str) -> str:
    return series.read_text(path, "its port") if (series.ROOT / path).exists() else ""
