"""Makes a branch of a PyTorch checkout with one commit per patch, ready for ghstack."""

import contextlib
import email.utils
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import install, pulls, records, series, upstreaming
from .apply import edited_paths, whole_diff
from .errors import Refusal
from .git import Git, GitError
from .records import Record
from .series import Patch


def stack(
    checkout: Path, names: Sequence[str], branch: str, upstream: bool = False
) -> list[Patch]:
    everything = series.read()
    if upstream:
        patches, notes = upstreaming.select(everything, names)
    else:
        patches, notes = series.select(everything, names) if names else everything, []
    git = _open(checkout, patches)
    author = _author(git)
    branch = git("check-ref-format", "--branch", branch)
    stacks = records.read_all(git)
    record = stacks.setdefault(branch, Record())
    start = _take_over(git, branch, record)
    for note in notes:
        print(note)
    pulls.carry_over(git, branch, stacks, patches, everything)
    record.start, record.tree = start, ""
    record.names |= {patch.subject: patch.name for patch in patches}
    records.write(records.path(git, branch), record)
    _store_ancestors(git, everything)
    git("switch", "--force-create", branch, record.start)
    mails = [
        series.mail(author, p.message(record.trailers.get(p.name, ())), whole_diff(p))
        for p in patches
    ]
    _apply(git, mails)
    record.tree = git("rev-parse", "HEAD^{tree}")
    records.write(records.path(git, branch), record)
    return patches


def _open(checkout: Path, patches: Sequence[Patch]) -> Git:
    git = Git(checkout.resolve())
    if not (checkout / ".git").exists() or not git.resolve("HEAD:torch/_dynamo"):
        raise Refusal(
            f"{checkout} is not a git checkout of PyTorch: name the top folder of one"
        )
    git.require_clean(untracked=False)
    for path in (path for patch in patches for path in patch.new_files):
        if (checkout / path).exists() and not git.resolve(f"HEAD:{path}"):
            raise Refusal(
                f"the series adds {path}, which is untracked in {checkout}: move it"
            )
    return git


def _author(git: Git) -> str:
    try:
        name, _, address = git("var", "GIT_AUTHOR_IDENT").partition(" <")
    except GitError:
        raise Refusal(
            "git does not know who you are, and the commits are to be yours: set "
            "user.name and user.email with `git config`"
        ) from None
    return email.utils.formataddr((name, address.partition(">")[0]))


def _take_over(git: Git, branch: str, record: Record) -> str:
    """Saves what the branch holds now, and returns the commit to build on."""
    start = git("rev-parse", "HEAD")
    tip = git.resolve(f"refs/heads/{branch}")
    if tip is None:
        return start
    if not record.start:
        raise Refusal(
            f"{git.folder} has a branch {branch} already: name another with --branch"
        )
    commits = records.log(git, branch, record)
    ours = [commit for commit, name, _ in commits if name]
    bottom = git("rev-parse", f"{ours[-1]}^") if ours else tip
    foreign = len(ours) < len(commits)
    if tip != record.start and (
        foreign or git.resolve(f"{tip}^{{tree}}") != record.tree
    ):
        backup = f"{branch}-before-{tip[:10]}"
        git("update-ref", f"refs/heads/{backup}", tip)
        print(f"{branch} has changed since it was made, so it is kept as {backup}.")
    return bottom if git("branch", "--show-current") == branch else start


def _store_ancestors(git: Git, patches: Sequence[Patch]) -> None:
    """Gives the repository each file as each patch expects it, to merge three-way from.

    The base's files come from the repository's history or from the install. Where
    neither has them, a patch still applies if its context is intact.
    """
    edited = edited_paths(patches)
    with contextlib.suppress(Refusal):
        stock = install.find()
        for content in filter(None, map(stock.read, edited)):
            git.raw("hash-object", "-w", "--stdin", stdin=content)
    with tempfile.TemporaryDirectory() as scratch:
        for patch in patches:
            for path in edited & patch.new_files.keys():
                git.raw("hash-object", "-w", "--stdin", stdin=patch.new_files[path])
            index = str(Path(scratch, patch.name))
            with contextlib.suppress(GitError):
                git("apply", f"--build-fake-ancestor={index}", stdin=patch.edits)
                git.using(GIT_INDEX_FILE=index)("apply", "--cached", stdin=patch.edits)


def _apply(git: Git, mails: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, str(number)) for number in range(len(mails))]
        for file, mail in zip(files, mails, strict=True):
            file.write_bytes(mail.encode())
        try:
            git(
                "am", "--3way", "--keep", "--no-scissors", "--whitespace=nowarn", *files
            )
        except GitError as error:
            stopped = git.internal("rebase-apply/final-commit")
            if not stopped.exists():
                raise
            subject = stopped.read_text(encoding="utf-8").partition("\n")[0]
            raise Refusal(
                f'"{subject}" met a conflict in {", ".join(git.conflicts()) or error.cause}: '
                f"in {git.folder}, resolve it and `git am --continue`, or `git am --abort`"
            ) from None
