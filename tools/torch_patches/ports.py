"""The ports to older releases as they are stored, in `backports/`.

backports/2.14/port.toml      its releases, and what it lacks, with the reasons
backports/2.14/resolved/      a file for each conflict that was resolved
backports/2.14/adapt.patch    the changes that no conflict asked for
backports/2.14/series.diff    made from the others: all that `enable` and `wheel` apply
"""

import hashlib
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from . import series
from .apply import applied, diff_paths, Files, patched_sources
from .errors import Refusal
from .git import GitError
from .series import BASE, Patch


FOLDER = "backports"

Original = Callable[[str], bytes | None]


@dataclass(frozen=True)
class Port:
    """The series on the releases that one diff fits. The base's port has no folder."""

    releases: tuple[str, ...] = (BASE,)  # the newest first
    folder: str | None = None
    # The reason for each patch and each pattern of tests, those of newer ports included.
    left_out: Mapping[str, str] = field(default_factory=dict)
    failing_tests: Mapping[str, str] = field(default_factory=dict)
    # Of those left out: the patches whose tests still run, and those whose edits the
    # port's own files take back, because later patches changed the same lines.
    keep_tests: frozenset[str] = frozenset()
    removed_by_hand: frozenset[str] = frozenset()

    @property
    def diff_path(self) -> str:
        return f"{self.folder}/series.diff"

    def kept(self, patches: Sequence[Patch]) -> list[Patch]:
        return [patch for patch in patches if patch.name not in self.left_out]

    def lacks(self) -> dict[str, list[dict[str, str]]]:
        """What `status` shows."""
        tables = {"left_out": self.left_out, "failing_tests": self.failing_tests}
        return {
            key: [{"name": name, "reason": reason} for name, reason in table.items()]
            for key, table in tables.items()
        }

    def digest(self, patches: Sequence[Patch]) -> str:
        if self.folder is None:
            return series.digest(patches)
        facts = series.digest(patches), self._diff(), self.lacks()
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]

    def new_files(self, patches: Sequence[Patch]) -> dict[str, bytes]:
        """The series' own files that the port starts from. Helpers of tests all stay."""
        files = series.new_files(patches)
        return {
            path: files[path]
            for patch in patches
            for path in patch.new_files
            if patch.name not in self.left_out
            or path.startswith("test/")
            and (patch.name in self.keep_tests or not series.is_test(path))
        }

    def sources(self, patches: Sequence[Patch], original: Original) -> Files:
        """The files of the torch package that the series adds, changes or deletes."""
        if self.folder is None:
            return patched_sources(patches, original)
        files = self.files(patches, original)
        return {p: files[p] for p in sorted(files) if p.startswith("torch/")}

    def files(self, patches: Sequence[Patch], original: Original) -> Files:
        """The same for a port that has a folder, together with the tests."""
        diff, new = self._diff(), self.new_files(patches)
        files: Files = {p: original(p) for p in diff_paths(diff, self.diff_path)}
        files.update(new)
        for expected, path in re.findall(r"^index (\w+)\..*\n--- a/(.*)", diff, re.M):
            if _blob_name(files[path] or b"") == expected:
                continue
            if path in new or path.startswith("test/"):
                raise Refusal(f"{self.diff_path} is older than {path}: run `make port`")
            raise Refusal(
                f"{path} is not the file that torch {' and '.join(self.releases)} "
                "published: install one of PyTorch's own builds"
            )
        try:
            return applied(files, diff, self.diff_path)
        except GitError as error:
            raise Refusal(
                f"{self.diff_path} does not apply ({error.cause}): run `make port`"
            ) from None

    def _diff(self) -> str:
        return series.read_text(self.diff_path, f"torch {self.releases[0]}")


def read() -> list[Port]:
    """The base's port, then the others from the newest release to the oldest."""
    folders = (f"{FOLDER}/{path.name}" for path in series.ROOT.glob(f"{FOLDER}/[!.]*/"))
    stored = sorted(
        map(_read_port, folders), key=lambda port: _number(port.releases[0])
    )
    ports = [Port()]
    for port in reversed(stored):
        newer = ports[-1]
        if _number(port.releases[0]) >= _number(newer.releases[-1]):
            raise Refusal(
                f"{port.folder} is for torch {port.releases[0]}, which is not older "
                f"than {newer.releases[-1]}: correct its releases, or delete it"
            )
        ports.append(
            replace(
                port,
                left_out={**newer.left_out, **port.left_out},
                failing_tests={**newer.failing_tests, **port.failing_tests},
                keep_tests=newer.keep_tests | port.keep_tests,
            )
        )
    return ports


def releases() -> list[str]:
    """All that are supported, from the oldest."""
    return [release for port in read() for release in port.releases][::-1]


def find(version: str) -> Port | None:
    """The port for a version of torch, whichever build it is."""
    release = version.partition("+")[0]
    return next((port for port in read() if release in port.releases), None)


def require(version: str, what: str) -> Port:
    if (port := find(version)) is None:
        raise Refusal(
            f"{what} is {version}, but the series is for {', '.join(releases())}: "
            f"use one of those, such as torch=={BASE}"
        )
    return port


def _read_port(folder: str) -> Port:
    path = f"{folder}/port.toml"
    try:
        data: dict[str, Any] = tomllib.loads(series.read_text(path, folder))
        found = sorted(data.pop("releases"), key=_number, reverse=True)
        left_out = {n: _one_line(why) for n, why in data.pop("left_out", {}).items()}
        failing = {
            test: _one_line(group["reason"])
            for group in data.pop("failing", ())
            for test in group["tests"]
        }
        lists = [frozenset(data.pop(k, ())) for k in ("keep_tests", "removed_by_hand")]
        for name in sorted(frozenset.union(*lists) - left_out.keys()):
            raise ValueError(f"{name} is not under left_out")
        if data or not found:
            raise ValueError(f"unknown key {min(data)}" if data else "no release")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"no key {error}" if isinstance(error, KeyError) else error
        raise Refusal(
            f"{series.ROOT / path} is not valid ({cause}): see docs/ports.md"
        ) from None
    return Port(tuple(found), folder, left_out, failing, *lists)


def _one_line(reason: str) -> str:
    if not reason.strip():
        raise ValueError("a reason is empty")
    return " ".join(reason.split())


def _number(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


def _blob_name(content: bytes) -> str:
    """As git names it in the `index` line of a diff."""
    blob = b"blob %d\0%s" % (len(content), content)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()
