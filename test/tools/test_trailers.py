"""The Upstream trailer, and what becomes of a patch that is renamed."""

import json
import re
import shutil

import pytest
from sandbox import commit, git, log, PATCHED, RELEASED, released, write


def test_trailers_go_to_the_work_tree_and_back(box):
    box.tool("develop")
    trailers = "Upstream: no, needs C++: a $lock\n"
    message = f"[lazy] Edit\n\nWhy.\n\nPatch: lazy\n{trailers}"
    commit(box.work, message, {"torch/lazy.py": ""})
    box.tool("save")
    patch = box.checkout / "patches/lazy.patch"
    assert f"\n\nWhy.\n\n{trailers}\n---\n" in patch.read_text()
    patch.write_bytes(patch.read_bytes().replace(b"\n", b"\r\n"))
    shutil.rmtree(box.work)
    box.tool("develop")
    assert git(box.work, "log", "-1", "--format=%B") == message.strip()
    pytorch = box.pytorch()
    box.tool("stack", pytorch, "lazy")
    assert log(pytorch, "%B") == ["[lazy] Edit", "", "Why."]


@pytest.mark.parametrize(
    "trailer, message",
    [
        ("Upstream: no", "third does not say why"),
        ("Upstream: no, ", "third does not say why"),
        ("Upstream: maybe", "third has `Upstream: maybe`: write `Upstream: yes` or"),
        ("Upstream:", "write `Upstream: yes` or"),
        ("Upstream: yes\nUpstream: yes", "keep one"),
        ("Upstream: no, it needs\na lock", "put it on one line"),
    ],
)
def test_malformed_trailer(box, trailer, message):
    box.mark("third", trailer)
    assert message in box.refused("status")


def test_only_patches_for_upstream(box):
    box.mark("first", "Upstream: no, needs C++")
    box.mark("second", "Upstream: yes")
    pytorch = box.pytorch()
    assert "no patch has `Upstream: yes`" in box.refused("stack", pytorch, "--upstream")
    box.mark("third", "Upstream: yes")
    why = "needs first, and that is not for upstream (needs C++)"
    output = box.tool("stack", pytorch, "--upstream").stdout
    assert output.splitlines()[0] == f"Left out second, which {why}."
    assert log(pytorch) == ["[core] Set l"]
    assert why in box.refused("stack", pytorch, "second", "--upstream")
    assert "first is not for" in box.refused("stack", "--upstream", pytorch, "first")


def test_lint_asks_for_a_true_upstream_mark(box):
    box.copy("tools/checks")
    box.mark("first", "Upstream: no, too slow")
    box.mark("second", "Upstream: yes")
    found = map(json.loads, box.run("-m", "checks.lint", "SERIES").stdout.splitlines())
    assert [(f["path"].rpartition("/")[2], f["name"]) for f in found] == [
        ("second.patch", "needs"),
        ("third.patch", "upstream"),
    ]


def test_work_tree_of_a_release_takes_the_renamed_series(box):
    released("worktree", box.work, "series")
    write(box.work, {".git/info/exclude": "__pycache__/\n/torch/lib\nversion.py\n"})
    assert box.tool("save").stdout == "Nothing to save.\n"
    box.rename("third", "last")
    box.mark("last", "Upstream: yes")
    box.tool("develop")
    assert git(box.work, "log", "-1", "--format=%b").endswith(
        "Patch: last\nUpstream: yes"
    )
    assert (box.core(), box.tool("save").stdout) == (PATCHED, "Nothing to save.\n")


@pytest.fixture
def submitted(box):
    """A checkout in which first, second and third have the pull requests 500 to 502."""
    pytorch = released("pytorch", box.folder / "pytorch", "torch-patches")
    record = (RELEASED / "torch-patches.json").read_text()
    write(pytorch, {".git/torch-patches/torch-patches.json": record})
    return pytorch


def numbers(pytorch):
    commits = log(pytorch, "%H")
    messages = (git(pytorch, "log", "-1", "--format=%B", c) for c in commits)
    return [" ".join(re.findall(r"/pull/(\d+)", message)) for message in messages]


def test_pull_requests_of_a_release_are_kept(box, submitted):
    for _ in range(2):
        assert "close" not in box.tool("stack", submitted).stdout
        assert numbers(submitted) == ["500", "501", "502"]


def test_pull_request_whose_patch_is_gone_is_listed(box, submitted):
    box.rename("third", "last")
    output = box.tool("stack", submitted).stdout
    assert numbers(submitted) == ["500", "501", ""]
    assert [line for line in output.splitlines() if "close" in line] == [
        "No patch has the pull request of third now: close "
        "https://github.com/pytorch/pytorch/pull/502"
    ]
    assert "close" not in box.tool("stack", submitted).stdout
    record = submitted / ".git/torch-patches/torch-patches.json"
    assert "pull/502" in record.read_text()


def test_damaged_record(box, submitted):
    write(submitted, {".git/torch-patches/torch-patches.json": "{"})
    assert "torch-patches.json is damaged" in box.refused("stack", submitted)
