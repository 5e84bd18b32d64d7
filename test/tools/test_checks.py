import json

import pytest
from sandbox import commit, SITE, write

from checks import bite, outcomes, upstream
from torch_patches.errors import Refusal
from torch_patches.series import Patch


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


def test_a_change_must_name_a_patch(tmp_path):
    path = tmp_path / "changes.toml"
    path.write_bytes(b'[[change]]\r\ntest = "t"\r\npatch = "gone"\r\nreason = "r"\r\n')
    assert upstream.read_changes(path, ["gone"]) == {"t"}
    with pytest.raises(Refusal, match="no patch gone"):
        upstream.read_changes(path, ["other"])


@pytest.mark.parametrize(
    "name, before, after, problem",
    [
        ("test_b", "failed", "passed", None),
        ("test_b", "passed", "passed", "does not fail without"),
        ("test_b", "failed", "failed", "fails with the patch"),
        ("test_pin_b", "passed", "passed", None),
        ("test_pin_b", "failed", "passed", "is marked as a pin"),
    ],
)
def test_bite_verdict(name, before, after, problem):
    _, _, problems = bite.judge(
        {"f::T::test_a": "failed", f"f::T::{name}": before},
        {"f::T::test_a": "passed", f"f::T::{name}": after},
    )
    assert [problem in text for text in problems] == [True] * (problem is not None)


def test_patch_of_tests_alone_must_fail_on_stock():
    def patch(edits, *new_files):
        return Patch("name", "Subject", "", (), edits, dict.fromkeys(new_files, b""))

    tests = "test/dynamo/test_it.py"
    patches = [patch("diff"), patch("diff", tests), patch("", "torch/new.py", tests)]
    patches.append(patch("", tests))
    assert [len(bite.baseline(patches, i)) for i in range(4)] == [0, 1, 2, 0]


def test_pins_alone_do_not_bite():
    pins = {"f::T::test_pin_a": "passed"}
    assert bite.judge(pins, pins) == (
        0,
        1,
        ["no test fails without the patch and passes with it"],
    )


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
