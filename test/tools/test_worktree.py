import json
import shutil
from pathlib import Path

import pytest
from sandbox import (
    commit,
    CORE,
    edit,
    git,
    PATCHED,
    STOCK,
    torch_files,
    torch_wheel,
    write,
)


@pytest.fixture
def box(box):
    box.tool("develop")
    return box


def subjects(box):
    return git(box.work, "log", "--reverse", "--format=%s").splitlines()


def amend_third(box, value="mine"):
    edit(box.work / "torch/core.py", "third", value)
    git(box.work, "commit", "--all", "--amend", "--no-edit")


def test_edits_are_live_and_do_not_reach_the_install(box):
    assert subjects(box) == [
        "torch 2.16.0",
        "[core] Set a",
        "[core] Set c",
        "[core] Set l",
    ]
    assert (box.core(), git(box.work, "status", "--porcelain")) == (PATCHED, "")
    edit(box.work / "torch/core.py", "third", "live")
    write(box.work, {"torch/lazy.py": "edited = True\n"})
    box.tool("develop")
    assert box.core() == "first second live"
    assert box.core(env={"TORCH_PATCHES": "off"}) == STOCK
    assert (box.site / "torch/lazy.py").read_text() == "value = 'lazy'\n"


def test_unchanged_commits_save_the_same_bytes(box):
    before = box.series()
    git(box.work, "config", "--global", "diff.noprefix", "true")
    git(box.work, "rebase", "--force-rebase", "--reset-author-date", "torch-2.16.0")
    assert box.tool("save").stdout == "Nothing to save.\n"
    assert box.series() == before


def test_save_writes_a_new_patch(box):
    before = box.series()
    files = {"torch/lazy.py": "value = 2\n", "test/dynamo/test_new.py": "y = 2\n"}
    commit(box.work, "[lazy] Make it zwei\n\nBecause of ü.\n\nNeeds: first", files)
    box.tool("save")
    changed = {k: v.decode() for k, v in box.series().items() if before.get(k) != v}
    old, new = git(
        box.work, "rev-parse", "HEAD^:torch/lazy.py", "HEAD:torch/lazy.py"
    ).split()
    assert changed == {
        "patches/series": "first\nsecond\nthird\nlazy-make-it-zwei\n",
        "test/dynamo/test_new.py": "y = 2\n",
        "patches/lazy-make-it-zwei.patch": f"""\
From: torch-patches <torch-patches@localhost>
Subject: [lazy] Make it zwei

Because of ü.

Needs: first
New-File: test/dynamo/test_new.py

---
diff --git a/torch/lazy.py b/torch/lazy.py
index {old}..{new} 100644
--- a/torch/lazy.py
+++ b/torch/lazy.py
@@ -1 +1 @@
-value = 'lazy'
+value = 2
""",
    }
    box.tool("enable")
    box.run("-c", "import torch.lazy; assert torch.lazy.value == 2")


def test_later_patch_edits_a_new_file(box):
    commit(
        box.work, "[extra] Make it two\n\nNeeds: first", {"torch/extra.py": "x = 2\n"}
    )
    box.tool("save")
    assert (box.checkout / "torch/extra.py").read_text() == "x = 2\n"
    shutil.rmtree(box.work)
    box.tool("develop")
    versions = [git(box.work, "show", f"{c}:torch/extra.py") for c in ("HEAD^", "HEAD")]
    assert versions == ["x = 1", "x = 2"]
    assert box.tool("save").stdout == "Nothing to save.\n"
    box.tool("enable")
    box.run("-c", "import torch.extra; assert torch.extra.x == 2")

    write(box.checkout, {"torch/extra.py": "x = 3\n"})
    assert "changed where extra-make-it-two edits it" in box.refused("enable")


def test_later_patch_extends_a_helper_of_tests(box):
    helper = "test/dynamo/some_utils.py"
    commit(box.work, "Add a helper\n\nPatch: helper", {helper: "a = 1\n"})
    commit(box.work, "Extend it\n\nNeeds: helper", {helper: "a = 1\nb = 2\n"})
    box.tool("save")
    shutil.rmtree(box.work)
    box.tool("develop")
    versions = [git(box.work, "show", f"{c}:{helper}") for c in ("HEAD^", "HEAD")]
    assert versions == ["a = 1", "a = 1\nb = 2"]
    box.tool("enable")
    tree = json.loads(box.tool("status", "--json").stdout)["tree"]
    assert not Path(tree, "test").exists()


def test_later_patch_may_not_delete_a_new_file(box):
    git(box.work, "rm", "torch/extra.py")
    commit(box.work, "Drop it")
    assert "which belongs to first" in box.refused("save")


def test_save_removes_a_dropped_patch_and_keeps_comments(box):
    write(box.checkout, {"patches/series": "# Core\nfirst\nsecond\n\n# More\nthird\n"})
    git(box.work, "rebase", "--onto", "HEAD~2", "HEAD~1")
    box.tool("save")
    series = box.series()
    assert series.pop("patches/series") == b"# Core\nfirst\n\n# More\nthird\n"
    assert sorted(series) == [
        "patches/first.patch",
        "patches/third.patch",
        "torch/extra.py",
    ]


def test_changes_on_both_sides_are_merged(box):
    write(box.checkout, {"test/dynamo/test_c.py": "c = 'theirs'\n"})
    amend_third(box)
    assert "torch-patches save" in box.refused("develop")
    assert box.tool("save").stdout == "Saved patches/third.patch\n"
    box.tool("develop")
    assert (box.work / "test/dynamo/test_c.py").read_text() == "c = 'theirs'\n"
    assert box.core() == "first second mine"


def test_same_file_changed_on_both_sides(box):
    edit(box.checkout / "patches/third.patch", "Why third.", "Their reason.")
    amend_third(box)
    before = box.series(), git(box.work, "rev-parse", "HEAD")
    assert "third.patch changed in both" in box.refused("save")
    box.refused("develop")
    assert (box.series(), git(box.work, "rev-parse", "HEAD")) == before


def test_save_does_not_overwrite_a_file_of_no_patch(box):
    write(box.checkout, {"torch/draft.py": "theirs\n"})
    commit(box.work, "Add a draft", {"torch/draft.py": "mine\n"})
    assert "torch/draft.py changed in both" in box.refused("save")
    assert (box.checkout / "torch/draft.py").read_text() == "theirs\n"


def test_develop_keeps_uncommitted_edits(box):
    write(box.work, {"torch/lazy.py": "mine = 1\n"})
    write(box.checkout, {"torch/extra.py": "x = 2\n"})
    box.tool("develop")
    assert git(box.work, "status", "--porcelain") == " M torch/lazy.py"
    write(box.work, {"torch/extra.py": "x = 'mine'\n"})
    write(box.checkout, {"torch/extra.py": "x = 3\n"})
    assert "git stash" in box.refused("develop")
    assert (box.work / "torch/extra.py").read_text() == "x = 'mine'\n"


@pytest.mark.parametrize(
    "message, files, expected",
    [
        (None, {"torch/new.py": ""}, "uncommitted changes (torch/new.py)"),
        ("Edit", {"test/dynamo/test_c.py": ""}, "which belongs to second"),
        ("fixup! [core] Set a", {"torch/lazy.py": ""}, "--autosquash"),
        ("Edit\n\nOne\n---\nTwo", {"torch/lazy.py": ""}, "indent that line"),
        ("Edit\n\nPatch: first", {"torch/lazy.py": ""}, "two patches are named first"),
        ("Edit\n\nPatch: ../up", {"torch/lazy.py": ""}, "cannot name a patch"),
        ("Edit", {"setup.py": ""}, "keep new files in torch/ or test/"),
    ],
)
def test_save_refusals(box, message, files, expected):
    before = box.series()
    commit(box.work, message, files) if message else write(box.work, files)
    assert expected in box.refused("save")
    assert box.series() == before


def test_rebase_there_and_back(box):
    before = box.series()
    files = torch_files("2.17.0", core=CORE.replace("g = 'stock'", "g = 'newer'"))
    box.tool("rebase", torch_wheel(box.folder, "2.17.0", files))
    assert subjects(box) == [
        "torch 2.17.0",
        "[core] Set a",
        "[core] Set c",
        "[core] Set l",
    ]
    assert "g = 'newer'" in (box.work / "torch/core.py").read_text()
    assert box.core() == STOCK  # its sources do not fit the installed libraries
    assert "the one supported base" in box.refused("save")
    box.tool("rebase")
    box.tool("develop")
    box.tool("save")
    assert (box.core(), box.series()) == (PATCHED, before)


def test_rebase_stops_at_a_conflict(box):
    other, tip = box.folder / "other", git(box.work, "rev-parse", "HEAD")
    write(other, torch_files("2.15.0", core=CORE.replace("l = 'stock'", "l = 'older'")))
    message = box.refused("rebase", other)
    assert '2 of 3 patches moved to 2.15.0, then "[core] Set l"' in message
    assert git(box.work, "status", "--porcelain") == "UU torch/core.py"
    assert "git rebase --continue" in box.refused("save")
    git(box.work, "rebase", "--abort")
    box.tool("develop")
    assert (git(box.work, "rev-parse", "HEAD"), box.core()) == (tip, PATCHED)
