"""Makes a branch for each patch, and its pull request text, to send from a fork."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import checkout_edits, pytorch, records, selection, series, staging
from .apply import whole_diff
from .errors import Refusal
from .files import replace_file
from .git import Git, GitError
from .series import Patch


@dataclass
class _Record:
    names: dict[str, str] = field(default_factory=dict)  # the patch of each branch
    made: dict[str, str] = field(default_factory=dict)  # the commit it was given last
    format: int = 1


def branches(
    checkout: Path, names: Sequence[str], prefix: str, upstream: bool = False
) -> Path:
    """Prints a line for each branch, and returns the folder of pull request texts."""
    everything = series.read()
    edits = checkout_edits.read(everything)
    patches, notes = selection.select(everything, names, upstream)
    git = pytorch.opened(checkout)
    file = records.folder(git) / ".branches.json"
    record = records.read(file, _Record)
    names_of = _name_branches(git, record, prefix, patches, everything)
    for note in notes:
        print(note)
    pytorch.store_ancestors(git, everything, edits)
    texts = records.folder(git) / "pull-requests"
    texts.mkdir(parents=True, exist_ok=True)
    conflicts = []
    with staging.index(git) as index:
        commits = _Commits(git, index, edits)
        for patch in patches:
            branch = names_of[patch.name]
            try:
                chain = commits.make(series.closure(everything, [patch]))
            except _Conflict as conflict:
                conflicts.append(patch.name)
                print(f"{branch}: left as it is, since {conflict}", flush=True)
                continue
            if not chain or chain[-1].patch is not patch:
                print(f"{branch}: not needed, since HEAD has this patch", flush=True)
                continue
            state = _move(git, branch, chain[-1].hash, record.made.get(branch))
            record.names[branch], record.made[branch] = patch.name, chain[-1].hash
            records.write(file, record)
            below = {names_of[c.patch.name]: c.patch.subject for c in chain[:-1]}
            replace_file(texts / f"{patch.name}.md", _text(patch, below).encode())
            print(f"{branch}: {state}", *chain[-1].notes, sep="\n  ", flush=True)
    if conflicts:
        raise Refusal(
            f"{', '.join(conflicts)} met a conflict: `torch-patches stack` with the "
            "patch's name stops there, so that you can resolve it"
        )
    return texts


class _Conflict(Exception):
    pass


@dataclass(frozen=True)
class _Commit:
    patch: Patch
    hash: str
    tree: str
    notes: list[str]


class _Commits:
    """Makes the user's commits on HEAD.

    They have HEAD's date, so the same patches give the same hashes in every branch and
    on every run, and only what has changed is pushed again.
    """

    def __init__(
        self, git: Git, index: staging.Index, edits: Sequence[checkout_edits.Edit]
    ) -> None:
        pytorch.author(git)
        head = git.neutral()("log", "-1", "--format=%H %T %cI", "HEAD", "--")
        self.head, self.tree, date = head.split()
        self.git = git.using(GIT_AUTHOR_DATE=date, GIT_COMMITTER_DATE=date)
        self.index, self.edits = index, edits
        self.diffs: dict[str, str] = {}
        self.made: dict[tuple[str, str], _Commit | None] = {}

    def make(self, patches: Sequence[Patch]) -> list[_Commit]:
        """A commit for each of the patches that HEAD lacks."""
        chain: list[_Commit] = []
        parent, tree = self.head, self.tree
        for patch in patches:
            if (parent, patch.name) not in self.made:
                self.made[parent, patch.name] = self._commit(parent, tree, patch)
            if commit := self.made[parent, patch.name]:
                chain.append(commit)
                parent, tree = commit.hash, commit.tree
        return chain

    def _commit(self, parent: str, before: str, patch: Patch) -> _Commit | None:
        if patch.name not in self.diffs:
            self.diffs[patch.name] = whole_diff(patch)
        try:
            tree = self.index.apply(before, self.diffs[patch.name])
        except GitError as error:
            raise _Conflict(f"{patch.name} does not apply ({error.cause})") from None
        if tree == before:
            return None
        tree, notes = checkout_edits.apply(self.index, tree, self.edits, patch)
        commit = self.git("commit-tree", tree, "-p", parent, stdin=patch.message())
        return _Commit(patch, commit, tree, notes)


def _name_branches(
    git: Git,
    record: _Record,
    prefix: str,
    patches: Sequence[Patch],
    everything: Sequence[Patch],
) -> dict[str, str]:
    """The branch of each patch. A pull request is tied to its branch, so that stays."""
    current = git("branch", "--show-current")
    if current in record.names or current in records.read_all(git):
        raise Refusal(
            f"{git.folder} is on {current}, which has patches already: `git switch` to "
            "the branch that the pull requests are for"
        )
    git("check-ref-format", "--branch", f"{prefix}name")
    existing = git("for-each-ref", "--format=%(refname:strip=2)", "refs/heads").split()
    earlier = {name: b for b, name in record.names.items() if b.startswith(prefix)}
    for name in sorted(earlier.keys() - {patch.name for patch in everything}):
        if (branch := earlier[name]) in existing:
            print(f"{branch}: no patch is named {name} now, so close its pull request")
    names_of = {}
    for patch in patches:
        branch = names_of[patch.name] = earlier.get(patch.name, prefix + patch.name)
        for other in existing:
            in_the_way = f"{branch}/".startswith(f"{other}/")
            if in_the_way and (other != branch or branch not in record.names):
                raise Refusal(
                    f"{git.folder} has a branch {other} already: name another --prefix"
                )
    return names_of


def _move(git: Git, branch: str, commit: str, last: str | None) -> str:
    """Points the branch at the commit, and says what became of it."""
    tip = git.resolve(f"refs/heads/{branch}")
    if tip and commit in (tip, last):
        return "unchanged"
    state = "updated" if tip else "created"
    if tip and tip != last:
        # Outside the prefix, so that a push of every branch leaves it out.
        backup = f"before-{tip[:10]}/{branch}"
        git("update-ref", f"refs/heads/{backup}", tip)
        state += f", and your own commits are kept on {backup}"
    git("branch", "--force", "--", branch, commit)
    return state


def _text(patch: Patch, below: dict[str, str]) -> str:
    """The title, a blank line and the body."""
    if not below:
        return patch.message()
    heading = (
        "Please review only the last commit. The others belong to these pull requests, "
        "which have to land first:\n"
    )
    lines = [f"- {subject} (branch `{branch}`)" for branch, subject in below.items()]
    return patch.message([heading, *lines])
