import re
import zipfile

import pytest
from sandbox import (
    CORE,
    edit,
    git,
    PATCHED,
    snapshot,
    STOCK,
    torch_files,
    torch_wheel,
    write,
)


# The line that the patch `first` sets is another one here, so it conflicts.
OLD_CORE = CORE.replace("a = 'stock'", "a = str('stock')")
MARKED = re.compile(r"<<<<<<< .*?>>>>>>> [^\n]*\n", re.S)


def add_port(box, name, releases, core=CORE, toml=""):
    write(box.checkout / "build/releases/2.16.0", torch_files())
    for release in releases:
        write(
            box.checkout / f"build/releases/{release}", torch_files(release, core=core)
        )
    write(
        box.checkout, {f"backports/{name}/port.toml": f"releases = {releases}\n{toml}"}
    )


def resolve(box, name, text="a = str('first')\n"):
    core = box.checkout / f"worktree-{name}/torch/core.py"
    core.write_text(MARKED.sub(text, core.read_text()))


def stored(box):
    return snapshot(box.checkout, "backports/**/*")


def on(box, version, core=OLD_CORE):
    box.install_torch(version, core=core)
    box.tool("enable")
    return box.core()


@pytest.fixture
def ported(box):
    """2.15 has one conflict, which is resolved. 2.14 has the same sources."""
    add_port(box, "2.15", ["2.15.0"], OLD_CORE)
    add_port(box, "2.14", ["2.14.0", "2.14.1"], OLD_CORE)
    assert "new conflict in torch/core.py" in box.refused("port")
    resolve(box, "2.15")
    box.tool("port")
    return box


def test_a_conflict_is_resolved_once(ported):
    resolutions = [path for path in stored(ported) if "/resolved/" in path]
    assert [path.split("/")[1] for path in resolutions] == ["2.15"]
    assert b"+a = str('first')" in stored(ported)[resolutions[0]]
    for version in ("2.15.0", "2.14.1+cpu", "2.14.0+cu130"):
        assert on(ported, version) == PATCHED
        assert ported.status()["base"] == version.partition("+")[0]
    assert "up to date" in ported.tool("port", "--check").stdout


def test_unresolved_markers_are_not_stored(box):
    add_port(box, "2.15", ["2.15.0"], OLD_CORE)
    assert "worktree-2.15" in box.refused("port")
    before = stored(box)
    write(box.checkout, {"worktree-2.15/torch/lazy.py": "value = 'edited'\n"})
    assert "core.py is not resolved yet" in box.refused("port")
    assert stored(box) == before


def test_a_fix_reaches_every_release(ported):
    edit(ported.checkout / "patches/third.patch", "+l = 'third'", "+l = 'fixed'")
    before = stored(ported)
    assert "2.15/series.diff is out of date" in ported.refused("port", "--check")
    assert stored(ported) == before
    ported.tool("port")
    assert on(ported, "2.14.1") == "first second fixed"


def test_a_fix_to_resolved_lines_stops_again(ported):
    for name in ("first", "second"):  # which has the line as context
        edit(ported.checkout / f"patches/{name}.patch", "a = 'first'", "a = 'fixed'")
    assert "2.15 has a new conflict" in ported.refused("port", "--check")
    assert "2.15 has a new conflict" in ported.refused("port")
    resolve(ported, "2.15", "a = str('fixed')\n")
    ported.tool("port")
    assert on(ported, "2.14.0") == "fixed second third"
    assert sum("/resolved/" in path for path in stored(ported)) == 1


def test_unused_resolution(ported):
    write(ported.checkout, {"backports/2.14/resolved/core-00000000.diff": "Old.\n"})
    assert "resolves no conflict" in ported.refused("port", "--check")
    ported.tool("port")
    assert not list(ported.checkout.glob("backports/2.14/resolved/*"))


def test_adaptation_reaches_older_releases_only(ported):
    ported.tool("port", "--edit", "2.15.0")
    write(ported.checkout, {"worktree-2.15/torch/extra.py": "x = 2\n"})
    ported.tool("port")
    assert b"+x = 2" in stored(ported)["backports/2.15/adapt.patch"]
    for version, core, x in (("2.16.0", CORE, "1"), ("2.14.1", OLD_CORE, "2")):
        on(ported, version, core)
        assert ported.run("-c", "from torch.extra import x; print(x)").stdout[0] == x

    write(ported.checkout, {"torch/extra.py": "x = 3\n"})
    assert "is older than torch/extra.py" in ported.refused("enable")
    assert "adapt.patch that misses torch/extra.py" in ported.refused("port")
    tree = ported.checkout / "worktree-2.15"
    assert "+x = 2" in (tree / "torch/extra.py.rej").read_text()
    (tree / "torch/extra.py.rej").unlink()
    ported.tool("port")
    assert "backports/2.15/adapt.patch" not in stored(ported)


def test_edits_on_both_sides_are_kept(ported):
    tree = ported.checkout / "worktree-2.15"
    (resolution,) = ported.checkout.glob("backports/2.15/resolved/*")
    edit(resolution, "+a = str('first')", "+a = str('pulled')")
    write(tree, {"torch/lazy.py": "value = 'edited'\n"})
    assert "git stash" in ported.refused("port")
    git(tree, "stash", "-u")
    ported.tool("port")
    git(tree, "stash", "pop")
    ported.tool("port")
    assert on(ported, "2.15.0") == "pulled second third"
    assert b"'edited'" in stored(ported)["backports/2.15/adapt.patch"]


def test_edits_survive_a_refusal(ported):
    toml = ported.checkout / "backports/2.15/port.toml"
    tree, text = ported.checkout / "worktree-2.15", toml.read_text()
    toml.write_text(f"{text}[left_out]\nfirst = 'Why.'\n")
    write(ported.checkout, {"patches/series": "first\nsecond\nthird\nfourth\n"})
    third = (ported.checkout / "patches/third.patch").read_text().partition("---\n")[0]
    diff = "--- a/torch/core.py\n+++ b/torch/core.py\n@@ -1,2 +1,2 @@\n"
    diff += "-a = 'first'\n+a = 'fourth'\n b = 'stock'\n"
    header = "diff --git a/torch/core.py b/torch/core.py\n"
    write(ported.checkout, {"patches/fourth.patch": f"{third}---\n{header}{diff}"})
    for value in ("one", "two"):
        write(tree, {"torch/lazy.py": f"value = {value!r}\n"})
        assert "list this one under removed_by_hand" in ported.refused("port")
    assert b"'two'" in stored(ported)["backports/2.15/adapt.patch"]


LACKS = """
[left_out]
second = '''It is for
speed alone.'''

[[failing]]
reason = "No such tag."
tests = ["test/conftest.py::test_*"]
"""


def test_left_out(box):
    write(box.checkout, {"test/conftest.py": ""})
    add_port(box, "2.15", ["2.15.0"], toml=LACKS)
    add_port(box, "2.14", ["2.14.1"])
    box.tool("port")
    assert on(box, "2.14.1", CORE) == "first stock third"
    status = box.status()
    assert [patch["name"] for patch in status["patches"]] == ["first", "third"]
    assert status["left_out"] == [
        {"name": "second", "reason": "It is for speed alone."}
    ]
    assert status["failing_tests"][0]["reason"] == "No such tag."
    assert status["supported"] == ["2.14.1", "2.15.0", "2.16.0"]
    text = box.tool("status").stdout
    assert "It is for speed alone." in text and "test/conftest.py::test_*" in text


@pytest.mark.parametrize("kept", [[], ["second"]])
def test_tests_of_a_patch_that_is_left_out(box, kept):
    toml = f"keep_tests = {kept}\n[left_out]\nsecond = 'Not needed.'"
    add_port(box, "2.15", ["2.15.0"], toml=toml)
    box.tool("port", "--edit", "2.15.0")
    test = box.checkout / "worktree-2.15/test/dynamo/test_c.py"
    assert test.exists() == bool(kept)


def test_upgrade_needs_only_enable(ported):
    assert on(ported, "2.14.1") == PATCHED
    ported.install_torch("2.15.0", core=OLD_CORE)
    assert ported.core(env={"TORCH_PATCHES": "off"}) == STOCK
    assert "no longer the 2.14.1" in ported.status()["note"]
    ported.tool("enable")
    assert (ported.core(), ported.status()["note"]) == (PATCHED, None)


def test_wheel(ported):
    files = torch_files("2.14.0+cpu", core=OLD_CORE)
    wheel = torch_wheel(ported.folder, "2.14.0+cpu", files)
    ported.tool("wheel", wheel, "--output", ported.folder / "out")
    (result,) = (ported.folder / "out").glob("torch-2.14.0+cpu.patches*")
    with zipfile.ZipFile(result) as archive:
        assert archive.read("torch/core.py").startswith(b"a = str('first')\n")
        assert archive.read("torch/extra.py") == b"x = 1\n"


def test_develop_on_an_older_release(ported):
    ported.install_torch("2.14.1", core=OLD_CORE)
    ported.tool("develop")
    edit(ported.checkout / "worktree-2.14/torch/core.py", "'third'", "'live'")
    assert ported.core() == "first second live"


@pytest.mark.parametrize("version", ["2.13.0", "2.14.2", "2.15.0rc1", "2.17.0"])
def test_other_releases_are_refused(ported, version):
    supported = "2.14.0, 2.14.1, 2.15.0, 2.16.0"
    ported.install_torch(version)
    assert supported in ported.refused("enable")
    assert supported in ported.refused("wheel", torch_wheel(ported.folder, version))
    assert "is not supported" in ported.status()["note"]


def test_build_with_other_sources_is_refused(ported):
    ported.install_torch("2.15.0+vendor", core=f"{OLD_CORE}m = 1\n")
    assert "not the file that torch 2.15.0 published" in ported.refused("enable")


def test_releases_that_differ_need_two_folders(ported):
    write(ported.checkout / "build/releases/2.14.0", torch_files("2.14.0"))
    assert "give it a folder of its own" in ported.refused("port", "--check")


def test_ports_as_windows_saves_them(ported):
    for path, content in stored(ported).items():
        (ported.checkout / path).write_bytes(content.replace(b"\n", b"\r\n"))
    assert on(ported, "2.15.0") == PATCHED
    ported.tool("port", "--check")


@pytest.mark.parametrize(
    "toml, message",
    [
        ("releases = [", "port.toml is not valid"),
        ("releases = []", "no release"),
        ("releases = ['2.16.0']", "not older than 2.16.0"),
        ("releases = ['2.15.0']\nleftout = 1", "unknown key leftout"),
        ("releases = ['2.15.0']\nleft_out.third = ' '", "a reason is empty"),
        ("releases = ['2.15.0']\nleft_out.gone = 'Why.'", "no patch of the series"),
        ("releases = ['2.15.0']\nkeep_tests = ['third']", "not under left_out"),
        (
            "releases = ['2.15.0']\n[[failing]]\nreason = 'Why.'\ntests = ['gone.py']",
            "gone.py, which does not exist",
        ),
    ],
)
def test_bad_description(box, toml, message):
    add_port(box, "2.15", ["2.15.0"])
    write(box.checkout, {"backports/2.15/port.toml": toml})
    assert message in box.refused("port", "--check")
