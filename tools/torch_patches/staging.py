"""Applies diffs to a repository's trees. No file, branch or index of the user's changes."""

import contextlib
import glob
import tempfile
from collections.abc import Generator
from pathlib import Path

from .git import Git, GitError


class Index:
    def __init__(self, git: Git) -> None:
        self.git = git
        self._holds: str | None = None
        self._results: dict[tuple[str, str, str | None], str] = {}

    def apply(self, tree: str, diff: str, path: str | None = None) -> str:
        """The tree after the diff, or after its part for `path`, merged three-way.

        That is `tree` itself if it has the change already. A conflict is a GitError.
        """
        key = tree, diff, path
        if diff and key not in self._results:
            only = [f"--include={glob.escape(path)}"] if path else []
            command = "apply", "--cached", "--whitespace=nowarn", *only
            if self._holds != tree:
                self.git("read-tree", tree)
            self._holds = None
            try:
                self.git(*command, "--3way", stdin=diff)
            except GitError as error:
                self.git("read-tree", tree)
                try:
                    self.git(*command, "--check", "--reverse", stdin=diff)
                except GitError:
                    raise error from None
            self._holds = self._results[key] = self.git("write-tree")
        return self._results.get(key, tree)

    def diff(self, before: str, after: str) -> str:
        if before == after:
            return ""
        options = "--patch", "--full-index", "--binary"
        return self.git.raw("diff-tree", *options, before, after).decode()


@contextlib.contextmanager
def index(git: Git) -> Generator[Index]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Index(git.neutral().using(GIT_INDEX_FILE=str(Path(scratch, "index"))))
