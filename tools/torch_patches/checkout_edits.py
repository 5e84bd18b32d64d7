"""A patch's edits to PyTorch's own test/ and docs/, which an installed torch lacks.

They are stored as `patches/checkout/NAME.diff`. git passes over the text before a diff,
where these lines say which tests it changes:

    Test: test/dynamo/test_misc.py::MiscTests::test_new_name
    Replaces: test/dynamo/test_misc.py::MiscTests::test_old_name
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import series
from .apply import diff_paths
from .errors import Refusal
from .git import GitError
from .series import Patch
from .staging import Index


FOLDER = "patches/checkout"


@dataclass(frozen=True)
class Edit:
    patch: str
    diff: str
    paths: tuple[str, ...]
    tests: tuple[str, ...]  # which must pass with it
    replaced: tuple[str, ...]  # which it renames or removes

    def advice(self, path: str) -> str:
        """What to say if its part for `path` does not apply."""
        tests = [t for t in self.tests + self.replaced if t.startswith(f"{path}::")]
        return (
            f"Update {', '.join(tests) or path} by hand: the edit that {self.patch} "
            "has for it does not apply."
        )


def read(patches: Sequence[Patch]) -> list[Edit]:
    """The edits of the whole series, in its order."""
    files = sorted((series.ROOT / FOLDER).glob("[!.]*.diff"))
    for file in files:
        if not any(patch.name == file.stem for patch in patches):
            raise Refusal(f"{file} is named for no patch: rename or delete it")
    edits = [_read(file, file.stem) for file in files]
    return [edit for patch in patches for edit in edits if edit.patch == patch.name]


def apply(
    index: Index, tree: str, edits: Sequence[Edit], patch: Patch
) -> tuple[str, list[str]]:
    """The tree after the patch's edits, and a line for each file that they do not fit."""
    notes = []
    for edit in filter(lambda edit: edit.patch == patch.name, edits):
        for path in edit.paths:
            try:
                tree = index.apply(tree, edit.diff, path)
            except GitError:
                notes.append(edit.advice(path))
    return tree, notes


def _read(file: Path, patch: str) -> Edit:
    name = f"{FOLDER}/{file.name}"
    text = series.read_text(name, patch)
    paths = tuple(dict.fromkeys(diff_paths(text, name)))
    for path in paths:
        if not path.startswith(("test/", "docs/")):
            raise Refusal(
                f"{name} edits {path}, outside test/ and docs/: move that to the patch"
            )
    tests, replaced = (
        tuple(re.findall(rf"^{key}:[ \t]*(\S.*?)[ \t]*$", text, re.M))
        for key in ("Test", "Replaces")
    )
    return Edit(patch, text, paths, tests, replaced)
