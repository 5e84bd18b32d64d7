"""Pull requests from a fork."""

import pytest
from sandbox import commit, CORE, edit, git, log, run, write

from torch_patches import series


PUSH = "push", "--force-with-lease", "--force-if-includes", "fork", "refs/heads/pr/*"


@pytest.fixture
def pytorch(box):
    pytorch = box.pytorch()
    run("git", "init", "--bare", box.folder / "fork")
    git(pytorch, "remote", "add", "fork", box.folder / "fork")
    git(pytorch, "push", "fork", "main")
    return pytorch


def branches(folder):
    """The subjects on each branch but main."""
    names = git(folder, "branch", "--format=%(refname:short)").split()
    return {
        name: log(folder, "%s", f"main..{name}") for name in names if name != "main"
    }


def text(pytorch, name):
    return (pytorch / f".git/torch-patches/pull-requests/{name}.md").read_text()


def states(box, *args):
    return box.tool("branches", *args).stdout.splitlines()[:-1]


def test_branches_are_pushed_and_updated(box, pytorch):
    box.mark("first", "Upstream: yes")
    write(pytorch, {"torch/lazy.py": "unfinished"})
    box.tool("branches", pytorch)
    git(pytorch, *PUSH)
    assert branches(box.folder / "fork") == {
        "pr/first": ["[core] Set a"],
        "pr/second": ["[core] Set a", "[core] Set c"],
        "pr/third": ["[core] Set l"],
    }
    assert git(pytorch, "rev-parse", "pr/second^") == git(
        pytorch, "rev-parse", "pr/first"
    )
    assert git(pytorch, "status", "-sb") == "## main\n M torch/lazy.py"
    assert log(pytorch, "%an: %B", "main..pr/first")[0] == "Tester, Ä: [core] Set a"
    assert text(pytorch, "first") == "[core] Set a\n\nWhy first.\n"
    assert text(pytorch, "second") == (
        "[core] Set c\n\nWhy second.\n\nPlease review only the last commit. The others "
        "belong to these pull requests, which have to land first:\n\n"
        "- [core] Set a (branch `pr/first`)\n"
    )

    write(box.checkout, {"torch/extra.py": "x = 2\n"})
    assert states(box, pytorch) == [
        *("pr/first: updated", "pr/second: updated", "pr/third: unchanged")
    ]
    git(pytorch, *PUSH)
    assert git(box.folder / "fork", "show", "pr/second:torch/extra.py") == "x = 2"
    assert states(box, pytorch, "--upstream") == ["pr/first: unchanged"]


def test_own_commit_is_never_lost(box, pytorch):
    box.tool("branches", pytorch, "--prefix", "pr/", "third")
    git(pytorch, "switch", "pr/third")
    commit(pytorch, "Mine", {"mine.txt": ""})
    tip = git(pytorch, "rev-parse", "HEAD")
    assert "is on pr/third" in box.refused("branches", pytorch)
    git(pytorch, "switch", "main")
    assert states(box, pytorch, "third") == ["pr/third: unchanged"]
    assert branches(pytorch) == {"pr/third": ["[core] Set l", "Mine"]}
    edit(box.checkout / "patches/third.patch", "Set l", "Set L")
    assert f"kept on before-{tip[:10]}/pr/third" in states(box, pytorch, "third")[0]
    assert branches(pytorch) == {
        f"before-{tip[:10]}/pr/third": ["[core] Set l", "Mine"],
        "pr/third": ["[core] Set L"],
    }


def test_push_spares_a_maintainer_s_commit(box, pytorch):
    box.tool("branches", pytorch, "third")
    git(pytorch, *PUSH)
    theirs = box.folder / "theirs"
    run("git", "clone", "--branch=pr/third", box.folder / "fork", theirs)
    commit(theirs, "Theirs", {"theirs.txt": ""})
    git(theirs, "push")
    git(pytorch, "fetch", "fork")
    edit(box.checkout / "patches/third.patch", "Set l", "Set L")
    box.tool("branches", pytorch, "third")
    assert run("git", *PUSH, cwd=pytorch, check=False).returncode == 1
    assert branches(box.folder / "fork") == {"pr/third": ["[core] Set l", "Theirs"]}


def test_patch_that_has_landed_drops_out(box, pytorch):
    box.tool("branches", pytorch, "second")
    git(pytorch, "merge", "--squash", "pr/first")
    commit(pytorch, "Set a (#1)")
    assert states(box, pytorch, "second") == [
        *("pr/first: not needed, since HEAD has this patch", "pr/second: updated")
    ]
    assert branches(pytorch)["pr/second"] == ["[core] Set c"]
    assert text(pytorch, "second") == "[core] Set c\n\nWhy second.\n"


def test_conflict_spares_the_other_branches(box, pytorch):
    moved = CORE.replace("a = 'stock'", "a = 'x'").replace("j = 'stock'", "j = 'x'")
    commit(pytorch, "Moved", {"torch/core.py": moved})
    assert "first, second met a conflict" in box.refused("branches", pytorch)
    assert branches(pytorch) == {"pr/third": ["[core] Set l"]}
    assert git(pytorch, "status", "--porcelain") == ""


@pytest.mark.parametrize(
    "prefix, message",
    [
        ("pr/", "has a branch pr/third already"),
        ("main/", "has a branch main already"),
        ("a b", "not a valid branch name"),
    ],
)
def test_refusals(box, pytorch, prefix, message):
    git(pytorch, "branch", "pr/third")
    assert message in box.refused("branches", pytorch, "--prefix", prefix)
    assert branches(pytorch) == {"pr/third": []}


def test_every_real_patch_applies_with_just_what_it_needs(real):
    pytorch = real.pytorch()
    real.tool("branches", pytorch)
    tips = git(pytorch, "branch", "--list", "pr/*", "--format=%(subject)").splitlines()
    assert sorted(tips) == sorted(patch.subject for patch in series.read())


def test_branch_whose_patch_is_gone_is_listed_and_kept(box, pytorch):
    box.tool("branches", pytorch, "--prefix", "pr/", "third")
    box.rename("third", "last")
    assert states(box, pytorch, "last") == [
        "pr/third: no patch is named third now, so close its pull request",
        "pr/last: created",
    ]
    assert branches(pytorch) == {
        "pr/last": ["[last] Set l"],
        "pr/third": ["[core] Set l"],
    }
