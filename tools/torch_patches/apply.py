"""Turns patches into patched files, or into whole diffs."""

import functools
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .errors import Refusal
from .git import Git, GitError
from .series import BASE, Patch


# The content of files by their paths. None is a file that does not exist.
Files = dict[str, bytes | None]


def edited_paths(patches: Sequence[Patch]) -> set[str]:
    """The files that the patches edit: PyTorch's, and those of earlier patches."""
    edits = {patch.name: patch.edits for patch in patches if patch.edits}
    return {
        path
        for name, diff in edits.items()
        for path in diff_paths(diff, f"patches/{name}.patch")
    }


@functools.cache
def diff_paths(diff: str, source: str) -> tuple[str, ...]:
    try:
        lines = Git.plain(Path("/")).paths("apply", "--numstat", stdin=diff)
    except GitError as error:
        raise Refusal(f"{source} is damaged ({error.cause}): restore it") from None
    return tuple(line.split("\t", 2)[2] for line in lines)


def apply_diff(git: Git, patch: Patch, diff: str, *options: str) -> None:
    try:
        git("apply", "--whitespace=nowarn", *options, stdin=diff)
    except GitError as error:
        raise Refusal(
            f"{patch.name} does not apply ({error.cause}): it needs an unchanged "
            f"torch {BASE}, so reinstall that or restore the patch"
        ) from None


def patched_sources(
    patches: Sequence[Patch], original: Callable[[str], bytes | None]
) -> Files:
    """The files of the torch package that the patches add, change or delete (None)."""
    paths = edited_paths(patches)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for path in paths:
            if (content := original(path)) is not None:
                write(folder / path, content)
        for patch in patches:
            if patch.edits:
                apply_diff(Git.plain(folder), patch, patch.edits)
            for path, content in patch.new_files.items():
                write(folder / path, content)
                paths.add(path)
        files = {p: folder / p for p in sorted(paths) if p.startswith("torch/")}
        return {p: f.read_bytes() if f.exists() else None for p, f in files.items()}


def applied(files: Files, diff: str, source: str) -> Files:
    """The files after the diff. It raises GitError unless all of it applies."""
    paths = diff_paths(diff, source) if diff else ()
    return files | (_apply(files, diff, paths) if paths else {})


def partly_applied(files: Files, diff: str, source: str) -> tuple[Files, list[str]]:
    """The files after what applies, and those beside which a .rej file has the rest."""
    files, rejected = dict(files), []
    parts = re.split(r"^(?=diff --git )", diff, flags=re.M)[1:]
    for path, part in zip(diff_paths(diff, source), parts, strict=True):
        try:
            files |= _apply(files, part, [path])
        except GitError:
            rejected.append(path)
            rest = f"{path}.rej"
            files |= _apply(files, part, [path, rest], reject=True)
            # git writes none for a file that is missing, or that is to be added.
            files[rest] = files[rest] or part.encode()
    return files, rejected


def _apply(
    files: Files, diff: str, paths: Sequence[str], *, reject: bool = False
) -> Files:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for path in paths:
            if (content := files.get(path)) is not None:
                write(folder / path, content)
        command = "apply", "--whitespace=nowarn", *["--reject"] * reject
        Git.plain(folder).raw(*command, stdin=diff.encode(), status=range(1 + reject))
        found = {path: folder / path for path in paths}
        return {p: f.read_bytes() if f.exists() else None for p, f in found.items()}


def difference(before: Files, after: Files) -> str:
    """The diff that turns one set of files into the other."""
    with tempfile.TemporaryDirectory() as scratch:
        for side, files in (("a", before), ("b", after)):
            Path(scratch, side).mkdir()
            for path, content in files.items():
                if content is not None and before.get(path) != after.get(path):
                    write(Path(scratch, side, path), content)
        options = "--no-index", "--no-prefix", "--no-renames", "--full-index"
        git = Git.plain(Path(scratch))
        return git.raw("diff", *options, "a", "b", status=range(2)).decode()


def whole_diff(patch: Patch) -> str:
    """The patch's edits, then its new files."""
    diff = patch.edits
    with tempfile.TemporaryDirectory() as scratch:
        for path, content in patch.new_files.items():
            write(Path(scratch, path), content)
            command = (
                "diff",
                "--no-index",
                "--full-index",
                "--binary",
                "/dev/null",
                path,
            )
            diff += Git.plain(Path(scratch)).raw(*command, status=1).decode()
    return diff


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
