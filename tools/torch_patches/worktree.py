"""The contributor's work tree: a git repository of the base, then a commit per patch.

The series can change on two sides, here and in the checkout. The tag `saved` marks the
commits as they were when the two last agreed, so each side's changes are known, and
neither is ever overwritten with the other's.
"""

import contextlib
import py_compile
import shutil
from collections.abc import Generator
from pathlib import Path

from . import commits, install, overlay, series, tree
from .errors import Refusal
from .files import locked, write_all
from .git import Git
from .install import Install


PATH = series.ROOT / "worktree"
SAVED = "refs/tags/saved"


def base_tag(release: str) -> str:
    return f"refs/tags/torch-{release}"


@contextlib.contextmanager
def opened() -> Generator[Git]:
    if not (PATH / ".git").exists():
        raise Refusal(
            "there is no work tree: run `python setup.py develop` in a clone of the series"
        )
    with locked(series.ROOT):
        yield Git(PATH)


def develop() -> None:
    """Makes the work tree, or brings the checkout's changes into it, and turns it on."""
    if not series.IS_CHECKOUT:
        raise Refusal("run `python setup.py develop` in a clone of the series")
    stock = install.base()
    with locked(series.ROOT):
        git = Git(PATH)
        if not PATH.exists():
            _create(stock)
        elif (PATH / ".git").exists():
            _refresh(git)
        else:
            raise Refusal(f"{PATH} is in the way of the work tree: move it elsewhere")
        tree.link(PATH, stock, stock.built())
        changed = git.paths("diff", "--name-only", base_tag(series.BASE), "--", "torch")
        with contextlib.suppress(py_compile.PyCompileError):  # an edit in progress
            tree.precompile(PATH, changed)
        overlay.enable_work_tree(PATH, stock)


def save() -> list[str]:
    """Writes the commits back to the checkout, and returns the paths that changed."""
    with opened() as git:
        git.require_clean(untracked=True)
        _require_base(git)
        before, after = _contents(git, SAVED), _contents(git, "HEAD")
        # The order of `after`, deletions last, keeps what a file names in existence.
        changes = {
            path: after.get(path)
            for path in after | before
            if after.get(path) not in (before.get(path), series.read_file(path))
        }
        _require_untouched(git, {path: before.get(path) for path in changes})
        if names := changes.get(series.ORDER):
            text = (series.read_file(series.ORDER) or b"").decode()
            text = series.reorder(text, series.order(names.decode()))
            changes[series.ORDER] = text.encode()
        write_all(series.ROOT, changes)
        git("update-ref", SAVED, "HEAD")
    return sorted(changes)


def commit_release(git: Git, folder: Path, release: str) -> str:
    """Makes a root commit of the sources in `folder`, and returns its tag."""
    repository = git.internal("").absolute()
    git = Git.at(folder, repository).neutral()
    git = git.using(GIT_INDEX_FILE=str(repository / "release-index"))
    git("read-tree", "--empty")
    git("add", "--force", "torch")
    commit = git("commit-tree", git("write-tree"), stdin=f"torch {release}\n")
    git("update-ref", base_tag(release), commit)
    (repository / "release-index").unlink()
    return base_tag(release)


def copy_sources(stock: Install, folder: Path) -> None:
    # Copies, since an editor would write through a link. They keep their times, so
    # that the install's bytecode stays valid for them.
    for path in stock.sources():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(stock.site / path, folder / path)
        (folder / path).chmod(0o644)


def init(folder: Path, stock: Install) -> Git:
    """Makes a repository whose one commit holds the sources of a release."""
    copy_sources(stock, folder)
    Git(folder, {"GIT_DIR": ".git"}).neutral()("init", "--initial-branch=series")
    git = Git.at(folder, folder / ".git").neutral()
    git("config", "core.autocrlf", "false")
    ignored = ["__pycache__/", ".pytest_cache/", ".hypothesis/", "*.so", "*.dylib"]
    ignored += sorted({f"/{path}" for path in ("nvidia", *stock.built())})
    git.internal("info").mkdir(exist_ok=True)
    git.internal("info/exclude").write_text("".join(f"{p}\n" for p in ignored))
    git("reset", commit_release(git, folder, stock.release))
    return git


def root(git: Git) -> str:
    return git("rev-list", "--max-parents=0", "HEAD")


def _create(stock: Install) -> None:
    patches = series.read()
    partial = PATH.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        git = init(partial, stock)
        git("reset", "--hard", commits.from_patches(git, "HEAD", patches))
        git("update-ref", SAVED, "HEAD")
        tree.link(partial, stock, tree.bytecode(stock, stock.sources()))
        partial.rename(PATH)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _refresh(git: Git) -> None:
    _require_base(git)
    tip = _checkout_as_commits(git)
    theirs, saved = _contents(git, tip), _contents(git, SAVED)
    if theirs == saved:
        return
    git.require_idle()
    ours = _contents(git, "HEAD")
    if ours not in (saved, theirs):
        raise Refusal(
            f"the series changed in the checkout, and {PATH} has commits that are not "
            "saved: run `torch-patches save`, then this again"
        )
    if ours != theirs:
        incoming = set(git.paths("diff", "--name-only", "--no-renames", "HEAD", tip))
        edited = git.paths("status", "--porcelain", "--no-renames", "-uall")
        for path in incoming & {entry[3:] for entry in edited}:
            raise Refusal(
                f"{path} changed in the checkout's series, and has uncommitted changes "
                f"in {PATH}: `git stash -u` them there, then run this again"
            )
        git("reset", "--keep", tip)
    git("update-ref", SAVED, "HEAD")


def _require_base(git: Git) -> None:
    if root(git) != git.resolve(base_tag(series.BASE)):
        raise Refusal(
            f"the commits of {PATH} do not sit on torch {series.BASE}, the one supported "
            "base: move them back with `torch-patches rebase`"
        )


def _require_untouched(git: Git, expected: dict[str, bytes | None]) -> None:
    differing = [p for p, content in expected.items() if series.read_file(p) != content]
    if not differing:
        return
    # A file written by hand can differ in form alone.
    canonical = _contents(git, _checkout_as_commits(git))
    for path in differing:
        if expected[path] is None or canonical.get(path) != expected[path]:
            raise Refusal(
                f"{path} changed in both the checkout and {PATH}, so nothing was "
                "saved: there, run `git branch mine && git reset --keep saved`, then "
                "`python setup.py develop` here, and cherry-pick from mine"
            )


def _checkout_as_commits(git: Git) -> str:
    return commits.from_patches(git, base_tag(series.BASE), series.read())


def _contents(git: Git, tip: str) -> dict[str, bytes]:
    return series.contents(commits.to_patches(git, tip))
