"""Makes a branch of a PyTorch checkout with one commit per patch, ready for ghstack."""

import email.utils
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import checkout_edits, pulls, pytorch, records, selection, series, staging
from .apply import whole_diff
from .errors import Refusal
from .git import Git, GitError
from .records import Record
from .series import Patch


def stack(
    checkout: Path, names: Sequence[str], branch: str, upstream: bool = False
) -> list[Patch]:
    everything = series.read()
    edits = checkout_edits.read(everything)
    patches, notes = selection.select(everything, names, upstream)
    git = pytorch.opened(checkout)
    _require_room(git, patches)
    author = email.utils.formataddr(pytorch.author(git))
    branch = git("check-ref-format", "--branch", branch)
    stacks = records.read_all(git)
    record = stacks.setdefault(branch, Record())
    start = _take_over(git, branch, record)
    pulls.carry_over(git, branch, stacks, patches, everything)
    record.start, record.tree = start, ""
    record.names |= {patch.subject: patch.name for patch in patches}
    records.write(records.path(git, branch), record)
    pytorch.store_ancestors(git, everything, edits)

    # Each mail holds all of its commit, so that `git am --continue` needs nothing of us.
    mails = []
    with staging.index(git) as index:
        tree = git("rev-parse", f"{start}^{{tree}}")
        for patch in patches:
            before = tree
            tree, advice = checkout_edits.apply(index, tree, edits, patch)
            notes += advice
            diff = whole_diff(patch) + index.diff(before, tree)
            message = patch.message(record.trailers.get(patch.name, ()))
            mails.append(series.mail(author, message, diff))
    for note in notes:
        print(note)
    git("switch", "--force-create", branch, start)
    _apply(git, mails)
    record.tree = git("rev-parse", "HEAD^{tree}")
    records.write(records.path(git, branch), record)
    return patches


def _require_room(git: Git, patches: Sequence[Patch]) -> None:
    git.require_clean(untracked=False)
    for path in (path for patch in patches for path in patch.new_files):
        if (git.folder / path).exists() and not git.resolve(f"HEAD:{path}"):
            raise Refusal(
                f"the series adds {path}, which is untracked in {git.folder}: move it"
            )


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
