"""Moves the work tree's commits onto another release of torch."""

import tempfile
from pathlib import Path

from . import commits, install, overlay, series, wheel, worktree
from .errors import Refusal
from .git import GitError


def rebase(torch: Path | None) -> str:
    """Returns the release that the commits are now on."""
    with worktree.opened() as git, tempfile.TemporaryDirectory() as scratch:
        git.require_clean(untracked=True)
        git("var", "GIT_COMMITTER_IDENT")  # or git would stop at the first commit
        release = _copy_sources(torch, Path(scratch))
        onto = worktree.base_tag(release)
        if git.resolve(onto) is None:
            worktree.commit_release(git, Path(scratch), release)
        state = overlay.manifest()
        if release != series.BASE and state and state["tree"] == str(worktree.PATH):
            overlay.disable()
            print(
                f"The series is off: {release} cannot run on {series.BASE}'s libraries."
            )
        total = len(commits.log(git, "HEAD"))
        try:
            git(
                "rebase",
                "--merge",
                "--no-autosquash",
                "--onto",
                onto,
                worktree.root(git),
            )
        except GitError:
            if not (conflicts := git.conflicts()):
                raise
            subject = git("log", "-1", "--format=%s", "REBASE_HEAD")
            raise Refusal(
                f"{len(commits.log(git, 'HEAD'))} of {total} patches moved to {release}, "
                f'then "{subject}" met a conflict in {", ".join(conflicts)}: in '
                f"{worktree.PATH}, resolve it and `git rebase --continue`, or "
                "`git rebase --abort`"
            ) from None
    return release


def _copy_sources(torch: Path | None, folder: Path) -> str:
    if torch is None or torch.is_dir():
        stock = install.find() if torch is None else install.find(torch)
        install.require_stock(stock.version, f"the torch in {stock.site}")
        stock.verify()
        worktree.copy_sources(stock, folder)
        return stock.release
    with wheel.opened(torch) as (archive, _, version):
        install.require_stock(version, torch.name)
        archive.extractall(folder, filter(install.is_source, archive.namelist()))
    return version.partition("+")[0]
