"""A patch's edits to PyTorch's own tests and docs."""

import pytest
from sandbox import commit, CORE, git, log, PATCHED, run, write


TEST = "".join(f"def test_{name}(): return 'stock'\n\n" for name in "abcdefghijkl")
FILES = {"test/test_core.py": TEST, "docs/source/core.md": "a\nb\n"}


def changed(*names):
    text = TEST
    for name in names:
        text = text.replace(f"{name}(): return 'stock'", f"{name}(): return 'new'")
    return text


@pytest.fixture
def pytorch(box):
    """first edits a test and a page, and third edits another test."""
    pytorch = box.pytorch()
    commit(pytorch, "Tests and docs", FILES)
    for name, test, files in (
        ("first", "a", {"docs/source/core.md": "a\nextra\nb\n"}),
        ("third", "l", {}),
    ):
        write(pytorch, files | {"test/test_core.py": changed(test)})
        diff = run("git", "diff", "--full-index", cwd=pytorch).stdout
        head = f"Why.\n\nTest: test/test_core.py::test_{test}\n\n"
        write(box.checkout, {f"patches/checkout/{name}.diff": head + diff})
        git(pytorch, "reset", "--hard")
    return pytorch


def touched(pytorch, branch="torch-patches"):
    command = "diff-tree", "-r", "--name-only", "--no-commit-id"
    commits = log(pytorch, "%H", f"main..{branch}")
    return [
        git(pytorch, *command, c, "--", "test/test_core.py", "docs") for c in commits
    ]


BOTH = "docs/source/core.md\ntest/test_core.py"


def test_edits_are_in_their_patch_s_commit(box, pytorch):
    file = box.checkout / "patches/checkout/first.diff"
    file.write_bytes(b"\r\n" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert "by hand" not in box.tool("stack", pytorch).stdout
    assert touched(pytorch) == [BOTH, "", "test/test_core.py"]
    assert (pytorch / "test/test_core.py").read_text() == changed("a", "l")
    git(pytorch, "switch", "main")
    box.tool("branches", pytorch)
    assert touched(pytorch, "pr/second") == [BOTH, ""]
    assert git(pytorch, "show", "pr/third:test/test_core.py") == changed("l").strip()


def test_edits_mean_nothing_to_the_overlay(box, pytorch):
    box.tool("enable")
    write(
        box.checkout, {"patches/checkout/first.diff": "", "patches/checkout/x.diff": ""}
    )
    assert (box.core(), box.status()["note"]) == (PATCHED, None)


def test_edit_that_does_not_apply_is_named(box, pytorch):
    moved = TEST.replace("a(): return 'stock'", "a(): pass").replace("test_k", "test_z")
    commit(pytorch, "Moved", {"test/test_core.py": moved})
    output = box.tool("stack", pytorch).stdout
    assert [line for line in output.splitlines() if "by hand" in line] == [
        "Update test/test_core.py::test_a by hand: the edit that first has for it does "
        "not apply."
    ]
    assert touched(pytorch) == ["docs/source/core.md", "", "test/test_core.py"]


def test_page_that_is_gone_is_named_and_one_that_is_done_is_not(box, pytorch):
    git(pytorch, "rm", "docs/source/core.md")
    commit(pytorch, "Moved", {"test/test_core.py": changed("l")})
    output = box.tool("stack", pytorch).stdout
    assert output.count("by hand") == output.count("Update docs/source/core.md") == 1
    assert touched(pytorch) == ["test/test_core.py", "", ""]


def test_edits_outlast_a_conflict(box, pytorch):
    moved = CORE.replace("a = 'stock'", "a = 'moved'")
    commit(pytorch, "Moved", {"torch/core.py": moved})
    assert "git am --continue" in box.refused("stack", pytorch)
    write(pytorch, {"torch/core.py": CORE.replace("a = 'stock'", "a = 'first'")})
    git(pytorch, "add", "torch/core.py")
    git(pytorch, "am", "--continue")
    assert touched(pytorch) == [BOTH, "", "test/test_core.py"]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("fourth", None, "fourth.diff is named for no patch: rename or delete it"),
        ("second", "words\n", "patches/checkout/second.diff is damaged"),
        ("second", "--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n-a\n+b\n", "outside test/"),
    ],
)
def test_refusals(box, pytorch, name, text, message):
    folder = box.checkout / "patches/checkout"
    write(folder, {f"{name}.diff": text or (folder / "first.diff").read_text()})
    assert message in box.refused("stack", pytorch)
    assert git(pytorch, "branch") == "* main"
