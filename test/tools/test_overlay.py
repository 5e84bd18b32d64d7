import itertools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from sandbox import edit, PATCHED, refusal, run, snapshot, STOCK, write


# Runs `enable`, and fails it at the Nth call that changes the environment.
INTERRUPTED = """
import errno, os, signal, sys
from torch_patches import cli, overlay

how, left = sys.argv[1], int(sys.argv[2])

def audit(event, args):
    global left
    writes = event in ("os.mkdir", "os.symlink", "os.rename")
    writes |= event == "open" and bool(args[2] & (os.O_WRONLY | os.O_RDWR))
    removes = how == "kill" and event in ("os.remove", "os.rmdir")
    if removes or (writes and any("torch-patches" in str(arg) for arg in args[:2])):
        left -= 1
        if left == -1 and how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if left < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

sys.addaudithook(audit)
sys.argv[1:] = ["enable"]
sys.exit(cli.main())
"""


def test_enable_and_disable(box):
    before = snapshot(box.site)
    assert (box.core(), box.status()["enabled"]) == (STOCK, False)
    box.tool("enable")
    assert box.core() == PATCHED
    box.run("-c", "import torch.extra, torch.lazy")  # which writes bytecode
    status = box.status()
    assert status.pop("tree").startswith(str(box.site))
    assert status == {
        "enabled": True,
        "base": "2.16.0",
        "note": None,
        "supported": ["2.16.0"],
        "left_out": [],
        "failing_tests": [],
        "patches": [
            {"name": "first", "subject": "[core] Set a"},
            {"name": "second", "subject": "[core] Set c"},
            {"name": "third", "subject": "[core] Set l"},
        ],
    }
    for _ in range(2):
        box.tool("disable")
    assert box.core() == STOCK
    assert snapshot(box.site) == before


@pytest.mark.parametrize("value", ["off", "OFF", "0"])
def test_switched_off_for_one_process(box, value):
    box.tool("enable")
    assert box.core(env={"TORCH_PATCHES": value}) == STOCK
    assert not box.status(env={"TORCH_PATCHES": value})["enabled"]


def test_local_version_of_the_base(box):
    box.install_torch("2.16.0+cpu")
    box.tool("enable")
    assert box.core() == PATCHED


def test_start_up_imports_only_the_hook(box):
    code = "import sys; print(*sys.modules)"
    before = set(box.run("-c", code).stdout.split())
    box.tool("enable")
    after = set(box.run("-c", code).stdout.split())
    assert after - before == {"torch_patches", "torch_patches.hook"}


def test_bytecode_is_ready_for_the_first_import(box):
    box.run("-c", "import torch.lazy")
    box.tool("enable")
    log = box.run("-B", "-v", "-c", "import torch.lazy, torch.extra").stderr
    loaded = [line for line in log.splitlines() if "code object from" in line]
    loaded = [line for line in loaded if "/torch/" in line]
    assert len(loaded) == 4 and all(".pyc" in line for line in loaded)


def test_running_process_keeps_its_tree(box):
    box.tool("enable")
    code = "import torch; print(flush=True); input(); import torch.extra, torch.lazy"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([box.python, "-c", code], cwd=box.folder, **pipes) as process:
        process.stdout.readline()
        box.tool("enable")
        box.tool("disable")
        process.communicate(b"\n")
    assert process.returncode == 0
    box.tool("disable")
    assert list(box.site.glob("torch-patches*")) == []


def test_status_notices_a_newer_series(box):
    box.tool("enable")
    write(box.checkout, {"patches/series": "first\n"})
    assert "torch-patches enable" in box.status()["note"]
    assert box.core() == PATCHED


def test_series_as_windows_saves_it(box):
    write(box.checkout, {"patches/series": "\ufeff# Core\nfirst \n\nsecond\nthird"})
    for path, content in box.series().items():
        (box.checkout / path).write_bytes(content.replace(b"\n", b"\r\n"))
    box.tool("enable")
    assert box.core() == PATCHED


def test_git_settings_and_an_enclosing_repository_change_nothing(box):
    run("git", "init", box.folder)
    for setting in ("core.autocrlf=true", "apply.whitespace=error"):
        run("git", "config", "--global", *setting.split("="))
    box.tool("enable", env={"TMPDIR": str(box.folder), "GIT_DIR": f"{box.folder}/.git"})
    assert box.core() == PATCHED


@pytest.mark.parametrize("version", ["2.17.0", "2.16.0+cpu"])
def test_torch_replaced_under_the_overlay(box, version):
    box.tool("enable")
    box.install_torch(version)
    code = "import importlib.util as u; u.find_spec('torch'); import torch; print(torch.core.a)"
    result = box.run("-c", code)
    assert result.stdout == "stock\n"
    assert result.stderr.count("no longer the 2.16.0 that was patched") == 1
    assert not box.status()["enabled"]


def remove_tool(box):
    box.editable.unlink()


def delete_tree(box):
    shutil.rmtree((box.site / "torch-patches/current").resolve())


def move_environment(box):
    (box.folder / "env").rename(box.folder / "moved")
    box.python = box.folder / "moved/bin/python"


@pytest.mark.parametrize(
    "damage, message",
    [
        (remove_tool, "cannot load (No module named 'torch_patches')"),
        (lambda box: write(box.checkout, {"tools/torch_patches/hook.py": "("}), "load"),
        (delete_tree, "is gone"),
        (move_environment, "is gone"),
    ],
)
def test_overlay_that_cannot_load_says_so_once(box, damage, message):
    box.tool("enable")
    damage(box)
    assert box.run("-c", "import json").stderr == ""
    assert box.core(env={"TORCH_PATCHES": "off"}) == STOCK
    code = "import importlib.util as u; u.find_spec('torch'); import torch; print(torch.core.a)"
    result = box.run("-W", "always", "-c", code)
    assert (result.stdout, result.stderr.count("so this is stock torch")) == (
        "stock\n",
        1,
    )
    assert message in result.stderr


def test_disabled_before_torch_is_imported(box):
    box.tool("enable")
    code = "from torch_patches import overlay; overlay.disable(); import torch"
    assert box.run("-c", code).stderr == ""


def test_start_up_file_of_a_release(box):
    box.tool("enable")
    code = (
        "try:\n    from torch_patches.hook import install\nexcept ImportError:\n    pass\n"
        f"else:\n    install({str(box.site / 'torch-patches')!a})\n"
    )
    write(box.site, {"torch-patches.pth": f"import sys; exec({code!a}, {{}})\n"})
    assert (box.core(), box.status()["enabled"]) == (PATCHED, True)
    box.tool("disable")
    assert box.core() == STOCK


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda box: box.remove_torch(), "pip install torch==2.16.0"),
        (lambda box: box.install_torch("2.15.0"), "is 2.15.0, but the series is for"),
        (lambda box: box.install_torch("2.16.0+patches12"), "already patched"),
        (lambda box: write(box.site, {"torch/lazy.py": ""}), "lazy.py was edited"),
        (lambda box: (box.site / "torch/lazy.py").unlink(), "--force-reinstall"),
        (lambda box: box.install_torch(core="other = 1\n"), "first does not apply"),
        (lambda box: (box.checkout / "torch/extra.py").unlink(), "extra.py is missing"),
        (lambda box: write(box.checkout, {"torch/extra.py": "("}), "is not Python"),
        (lambda box: write(box.checkout, {"patches/series": "second"}), "needs first"),
        (
            lambda box: edit(box.checkout / "patches/first.patch", "@@ -1,", "@@ -1,9"),
            "damaged",
        ),
    ],
)
def test_refusals(box, damage, message):
    damage(box)
    before = snapshot(box.site)
    assert message in box.refused("enable")
    assert snapshot(box.site) == before


def test_without_git(box):
    assert "install git" in box.refused("enable", env={"PATH": ""})


def test_read_only_environment(box):
    box.site.chmod(0o555)
    # Without this capability, root is bound by permissions too.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    result = run(
        *unprivileged, box.python, "-m", "torch_patches", "enable", check=False
    )
    box.site.chmod(0o755)
    assert "as a user who can write there" in refusal(result)


@pytest.mark.parametrize("how", ["kill", "full disk"])
@pytest.mark.parametrize("old", [STOCK, "first stock stock"])
def test_interrupted_at_every_step(box, how, old):
    series = box.checkout / "patches/series"
    whole, seen = series.read_text(), set()
    for step in itertools.count():
        if PATCHED in seen or step == 0:
            series.write_text("first\n")
            box.tool("disable" if old == STOCK else "enable")
            series.write_text(whole)
        result = box.run("-c", INTERRUPTED, how, step, check=False)
        seen.add(box.core())
        if result.returncode == 0:
            break
        assert how == "kill" or "free some space" in refusal(result)
    assert seen == {old, PATCHED}
    assert (
        len(list((box.site / "torch-patches").iterdir())) == 2
    )  # a tree, and its link


def test_enables_at_once(box):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: box.tool("enable"), range(6)))
    assert box.core() == PATCHED
    assert len(list((box.site / "torch-patches").iterdir())) == 2
