"""The series as commits on a root commit that holds a torch release, and back."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import series
from .apply import apply_diff, whole_diff
from .errors import Refusal
from .git import Git
from .series import Patch


def from_patches(git: Git, base: str, patches: Sequence[Patch]) -> str:
    """Makes a commit of each patch and returns the last. No file or branch changes."""
    with tempfile.TemporaryDirectory() as scratch:
        git = git.neutral().using(GIT_INDEX_FILE=str(Path(scratch, "index")))
        tip = git("rev-parse", base)
        git("read-tree", tip)
        for patch in patches:
            if diff := whole_diff(patch):
                apply_diff(git, patch, diff, "--cached")
            message = patch.message([f"Patch: {patch.name}", *patch.own_trailers()])
            tip = git("commit-tree", git("write-tree"), "-p", tip, stdin=message)
    return tip


def to_patches(git: Git, tip: str) -> list[Patch]:
    git = git.neutral()
    if git("rev-list", "--merges", tip):
        raise Refusal(f"{git.folder} has a merge commit: flatten it with `git rebase`")
    patches: list[Patch] = []
    owners: dict[str, str] = {}
    for commit, name, subject, body in log(git, tip):
        _check_message(subject, body)
        diff = "-r", "--no-renames", f"{commit}^", commit
        added = git.paths("diff-tree", "--name-only", "--diff-filter=A", *diff)
        changed = git.paths("diff-tree", "--name-only", *diff)
        deleted = git.paths("diff-tree", "--name-only", "--diff-filter=D", *diff)
        for path in owners.keys() & changed:
            if path in deleted or series.is_test(path):
                raise Refusal(
                    f"{name} changes {path}, which belongs to {owners[path]}: move that "
                    "change into its commit with `git commit --fixup` and `git rebase -i`"
                )
        owners |= dict.fromkeys(added, name)
        # The blobs' names let git merge three-way where a file has moved on.
        options = "--patch", "--full-index", "--binary", "--diff-filter=a"
        edits = git.raw("diff-tree", *options, *diff).decode()
        files = {
            path: git.raw("cat-file", "blob", f"{commit}:{path}") for path in added
        }
        patches.append(Patch.parse(name, subject, body, edits, files))
    series.check(patches)
    return patches


def log(git: Git, tip: str) -> list[tuple[str, str, str, str]]:
    """The hash, patch name, subject and body of each commit above the root."""
    entries = []
    options = "--reverse", "--min-parents=1", "--format=%H%n%s%n%b"
    for entry in git.neutral().paths("log", *options, tip, "--"):
        commit, subject, body = entry.split("\n", 2)
        names = series.split_trailers(body)[1]["Patch"]
        name = names[0] if names else "-".join(re.findall(r"\w+", subject.lower()))
        entries.append((commit, name, subject, body))
    return entries


def _check_message(subject: str, body: str) -> None:
    if subject.startswith(("fixup! ", "squash! ", "amend! ")):
        raise Refusal(
            f'"{subject}" is not a patch: fold it in with '
            "`git rebase -i --autosquash --root`"
        )
    if line := re.search(r"^(---(\s.*)?$|diff -|Index: ).*", body, re.M):
        raise Refusal(
            f'git am would end the message of "{subject}" at the line '
            f"{line[0].splitlines()[0]!r}: indent that line"
        )
