import json

import pytest
from sandbox import commit, SITE, snapshot, write

from checks import outcomes, upstream
from torch_patches.checkout_edits import Edit


def test_outcomes_survive_a_test_that_kills_its_process(tmp_path):
    source = """
import os, pytest
class TestIt:
    def test_dies(self): os._exit(1)
    def test_fails(self): assert False
    def test_passes(self): pass
    def test_skips(self): pytest.skip()
"""
    write(tmp_path, {"test_it.py": source, "test_broken.py": "import missing"})
    assert outcomes.run_file(tmp_path / "test_it.py", tmp_path / "log", {}) == {
        "TestIt::test_dies": "failed",
        "TestIt::test_fails": "failed",
        "TestIt::test_passes": "passed",
        "TestIt::test_skips": "skipped",
    }
    broken = outcomes.run_file(tmp_path / "test_broken.py", tmp_path / "log", {})
    assert broken == {outcomes.IMPORT: "failed"}


@pytest.mark.parametrize(
    "stock, patched, changes, passes",
    [
        ("passed", "passed", set(), True),
        ("failed", "failed", set(), True),
        ("passed", "failed", set(), False),
        ("passed", "skipped", set(), False),
        ("passed", None, set(), False),
        ("passed", "failed", {"file::T::test"}, True),
        ("passed", "passed", {"file::T::test"}, False),
    ],
)
def test_upstream_verdict(stock, patched, changes, passes):
    results = {"file": ({"T::test": stock}, {"T::test": patched} if patched else {})}
    assert upstream.compare(results, changes) is passes


@pytest.mark.parametrize(
    "stock, patched, passes",
    [(None, "passed", True), (None, "failed", False), (None, None, False)]
    + [("passed", "failed", False), ("failed", "failed", True)],
)
def test_edited_test_must_pass(stock, patched, passes):
    sides = tuple({"T::test": side} if side else {} for side in (stock, patched))
    edited = {"file::T::test", "other::T::test"}
    assert upstream.compare({"file": sides}, set(), edited) is passes


def test_edits_go_to_a_copy_of_the_tests(tmp_path):
    write(tmp_path, {"theirs/a.py": "old\n", "theirs/b.py": "moved\n"})
    paths = "test/a.py", "test/b.py", "docs/c.md"
    diff = "".join(f"--- a/{p}\n+++ b/{p}\n@@ -1 +1 @@\n-old\n+new\n" for p in paths)
    edits = [Edit("name", diff, paths, ("test/b.py::T::test",), ())]
    (note,) = upstream.copy_with_edits(tmp_path / "theirs", tmp_path / "ours", edits)
    assert note.startswith("Update test/b.py::T::test by hand")
    assert snapshot(tmp_path, "**/a.py") == {
        "ours/test/a.py": b"new\n",
        "theirs/a.py": b"old\n",
    }


@pytest.mark.parametrize(
    "code, name", [("RUFF", "F821"), ("FORMAT", "format"), ("PYREFLY", "unknown-name")]
)
def test_lint_reports_only_the_lines_that_patches_add(box, code, name):
    box.copy("tools/checks")
    box.share(["ruff", *(path.name for path in SITE.glob("pyrefly*"))])
    for tool in ("ruff", "pyrefly"):
        box.python.with_name(tool).symlink_to(SITE.parents[2] / "bin" / tool)
    upstream_lines = "old  =  undefined_there\n" + "pass\n" * 4
    box.install_torch(lazy=upstream_lines)
    write(box.checkout, {"patches/series": ""})
    box.tool("develop")
    commit(
        box.work,
        "Add\n\nPatch: add",
        {"torch/lazy.py": f"{upstream_lines}new  =  undefined\n"},
    )
    box.tool("save")
    patch = box.checkout / "patches/add.patch"
    (found,) = map(
        json.loads, box.run("-m", "checks.lint", code, patch).stdout.splitlines()
    )
    assert (found["path"], found["name"]) == (str(patch), name)
    assert patch.read_text().splitlines()[found["line"] - 1] == "+new  =  undefined"
