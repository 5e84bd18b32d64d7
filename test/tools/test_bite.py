import pytest
from sandbox import commit, edit, SITE

from checks import bite
from torch_patches.series import Patch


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
def test_verdict(name, before, after, problem):
    _, _, problems = bite.judge(
        {"f::T::test_a": "failed", f"f::T::{name}": before},
        {"f::T::test_a": "passed", f"f::T::{name}": after},
    )
    assert [problem in text for text in problems] == [True] * (problem is not None)


def test_pins_alone_do_not_bite():
    pins = {"f::T::test_pin_a": "passed"}
    problem = "no test fails without the patch and passes with it"
    assert bite.judge(pins, pins) == (0, 1, [problem])


def test_tests_fail_on_what_a_patch_needs_or_on_stock_if_it_has_only_tests():
    def patch(name, needs, edits, *files):
        return Patch(name, "Subject", "", needs, edits, dict.fromkeys(files, b""))

    tests = "test/dynamo/test_it.py"
    patches = [
        patch("a", (), "diff"),
        patch("b", (), "diff", tests),
        patch("c", ("b",), "", "torch/new.py", tests),
        patch("d", ("c",), "", tests),
    ]
    found = [[p.name for p in bite.baseline(patches, i)] for i in range(4)]
    assert found == [[], [], ["b"], []]


@pytest.mark.parametrize(
    "message, name",
    [
        ("ModuleNotFoundError: No module named 'torch.a.new'", "new"),
        ("ImportError: cannot import name 'new' from 'torch.a'", "new"),
        ("AttributeError: module 'torch.a' has no attribute 'new'", "new"),
        ("AttributeError: torch._dynamo.config.new does not exist", "new"),
        ("AttributeError: <class 'A'> does not have the attribute 'new'", "new"),
        ("AttributeError: 'NoneType' object has no attribute 'sum'", None),
    ],
)
def test_missing_name_counts_only_if_the_patch_adds_it(message, name):
    report = {"f::T::test": ("failed", message)}
    lacking = {"f::T::test"} if name else set()
    assert bite.sort_failures(report, lambda found: found == name) == (lacking, {})
    assert bite.sort_failures(report, lambda _: False)[1].keys() == lacking


def test_patches_run_on_what_they_need_and_results_are_kept(box, tmp_path):
    box.copy("tools/checks")
    needed = "*pytest*", "pluggy*", "iniconfig*", "packaging*", "pygments*", "py.py"
    box.share({p.name for n in (*needed, "xdist", "execnet") for p in SITE.glob(n)})
    box.tool("develop")

    def add(name, needs, source, files):
        test = f"import torch\n{source}".replace("TEST", "def test_it():")
        files = files | {f"test/dynamo/test_{name}.py": test}
        commit(box.work, f"{name}\n\nPatch: {name}\n{needs}", files)

    source = (
        "from torch.new import value\nTEST assert (value, torch.core.l) == (1, 'third')"
    )
    add("named", "", source, {"torch/new.py": "value = 1\n"})
    source = "import torch.lazy\nassert torch.lazy.value == 2\nTEST pass"
    add("broken", "", source, {"torch/lazy.py": "value = 2\n"})
    box.tool("save")

    def check(*names):
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = "-m", "checks.bite", "--jobs=1", *names
        result = box.run(*command, env=env, check=False)
        return result.returncode, " ".join(result.stdout.split())

    status, output = check("named", "broken")
    assert status == 1
    assert "with the patch and what it needs: test/dynamo/test_named.py" in output
    assert "only because it cannot be imported: test/dynamo/test_broken.py" in output

    patch = box.checkout / "patches/named.patch"
    edit(patch, "New-File", "Needs: third\nNew-File")
    status, output = check("named")
    assert (status, "named 1 1 1 0" in output) == (0, True)
    logs = list(box.checkout.glob("build/bite/named/*.log"))
    assert len(logs) == 2
    for log in logs:
        log.unlink()
    assert check("named") == (status, output)
    assert not any(log.exists() for log in logs)
