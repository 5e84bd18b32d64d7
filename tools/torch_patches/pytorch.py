"""A git checkout of PyTorch, as `stack` and `branches` need it."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import install
from .apply import edited_paths
from .checkout_edits import Edit
from .errors import Refusal
from .git import Git, GitError
from .series import Patch


def opened(checkout: Path) -> Git:
    git = Git(checkout.resolve())
    if not (checkout / ".git").exists() or not git.resolve("HEAD:torch/_dynamo"):
        raise Refusal(
            f"{checkout} is not a git checkout of PyTorch: name the top folder of one"
        )
    return git


def author(git: Git) -> tuple[str, str]:
    """The user's name and address."""
    try:
        name, _, address = git("var", "GIT_AUTHOR_IDENT").partition(" <")
    except GitError:
        raise Refusal(
            "git does not know who you are, and the commits are to be yours: set "
            "user.name and user.email with `git config`"
        ) from None
    return name, address.partition(">")[0]


def store_ancestors(
    git: Git, patches: Sequence[Patch], edits: Sequence[Edit] = ()
) -> None:
    """Gives the repository each file as each patch expects it, to merge three-way from.

    The base's files come from the repository's history or from the install. Where
    neither has them, a patch still applies if its context is intact.
    """
    edited = edited_paths(patches)
    contents = [p.new_files[path] for p in patches for path in edited & {*p.new_files}]
    with contextlib.suppress(Refusal):
        contents += filter(None, map(install.find().read, edited))
    diffs = [patch.edits for patch in patches] + [edit.diff for edit in edits]
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, str(number)) for number in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        git("hash-object", "-w", "--no-filters", "--", *files)
        for number, diff in enumerate(filter(None, diffs)):
            index = str(Path(scratch, f"index-{number}"))
            with contextlib.suppress(GitError):
                git("apply", f"--build-fake-ancestor={index}", stdin=diff)
                git.using(GIT_INDEX_FILE=index)("apply", "--cached", stdin=diff)
