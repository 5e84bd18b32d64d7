"""New files that later patches edit.

The checkout holds each new file as the whole series leaves it, so that it can be read
and linted. What its first patch adds is found by undoing the edits of the others.
"""

import glob
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .errors import Refusal
from .git import Git, GitError


def replay(
    files: Mapping[str, bytes], edits: Mapping[str, str], *, undo: bool = False
) -> dict[str, bytes]:
    """`files` after the diffs in `edits`, which go by patch name, or else before them."""
    files = dict(files)
    for name in reversed(list(edits)) if undo else edits:
        paths = [path for path in files if f"\n+++ b/{path}\n" in edits[name]]
        if paths:
            files |= _apply(
                {path: files[path] for path in paths}, name, edits[name], undo
            )
    return files


def _apply(
    files: dict[str, bytes], name: str, diff: str, undo: bool
) -> dict[str, bytes]:
    options = ["--whitespace=nowarn", *(f"--include={glob.escape(p)}" for p in files)]
    with tempfile.TemporaryDirectory() as scratch:
        for path, content in files.items():
            Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, path).write_bytes(content)
        try:
            git = Git.plain(Path(scratch))
            git("apply", *options, *["--reverse"] * undo, stdin=diff)
        except GitError as error:
            raise Refusal(
                f"a file has changed where {name} edits it ({error.cause}): restore the "
                "file, and make that change in the work tree"
            ) from None
        return {path: Path(scratch, path).read_bytes() for path in files}
