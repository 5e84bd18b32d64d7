"""torch with only some of the patches, merged three-way as `stack` merges them."""

import contextlib
import io
import re
import tarfile
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path, PurePosixPath

from torch_patches import commits, staging
from torch_patches.apply import edited_paths, whole_diff, write
from torch_patches.errors import Refusal
from torch_patches.git import Git, GitError
from torch_patches.install import Install
from torch_patches.series import Patch


class Trees:
    """git trees that hold the files which the series edits or adds, and no others."""

    def __init__(self, index: staging.Index, base: str, stock: Install) -> None:
        self.index, self.git, self.base, self.stock = index, index.git, base, stock
        self._diffs: dict[str, str] = {}

    def of(self, patches: Sequence[Patch]) -> str:
        """The tree with just these patches. Call it from one thread."""
        tree = self.base
        for patch in patches:
            if patch.name not in self._diffs:
                self._diffs[patch.name] = whole_diff(patch)
            try:
                tree = self.index.apply(tree, self._diffs[patch.name])
            except GitError as error:
                raise Refusal(
                    f"{patch.name} does not apply on what {patches[-1].name} needs "
                    f"({error.cause}): add a Needs trailer"
                ) from None
        return tree

    def torch_hash(self, tree: str) -> str:
        return self.git("ls-tree", tree, "torch")

    def files(self, tree: str, folder: str) -> dict[str, bytes | None]:
        """The files in `folder` that differ from stock's. None is deleted."""
        changed = self.git.paths("diff-tree", "-r", "--name-only", self.base, tree)
        files: dict[str, bytes | None] = dict.fromkeys(
            path for path in changed if path.startswith(f"{folder}/")
        )
        with tarfile.open(fileobj=io.BytesIO(self.git.raw("archive", tree))) as archive:
            for member in archive:
                if member.name in files and (file := archive.extractfile(member)):
                    files[member.name] = file.read()
        return files

    def adds(self, before: str, after: str, name: str) -> bool:
        """Whether `after` has a module or a definition of this name that `before` lacks."""
        return self._definitions(after, name) > self._definitions(before, name)

    def _definitions(self, tree: str, name: str) -> int:
        paths = self.git.paths("ls-tree", "-r", "-t", "--name-only", tree, "torch")
        modules = sum(PurePosixPath(path).stem == name for path in paths)
        try:
            lines = self.git("grep", "-h", "-w", "-F", "-e", name, tree, "--", "torch")
        except GitError:  # no match
            lines = ""
        pattern = rf"\b(?:def|class|import|as) {name}\b|\b{name} ?(?::|=(?!=))"
        return modules + len(re.findall(pattern, lines))


@contextlib.contextmanager
def trees(patches: Sequence[Patch], stock: Install) -> Generator[Trees]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for path in edited_paths(patches):
            if (content := stock.read(path)) is not None:
                write(folder / path, content)
        git = Git.at(folder, folder / ".git").neutral()
        git("init")
        git("add", "--force", ".")
        base = git("write-tree")
        # This stores each file as each patch expects it, to merge from.
        commits.from_patches(git, git("commit-tree", base, stdin="stock"), patches)
        with staging.index(git) as index:
            yield Trees(index, base, stock)
