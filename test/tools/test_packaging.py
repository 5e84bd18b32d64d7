"""The tool as users install it, and the real series on the real torch."""

import sys
import zipfile
from pathlib import Path

import pytest
from sandbox import commit, git, PATCHED, ROOT, run, Sandbox, SITE, STOCK, write

from torch_patches import checkout_edits, series


def pip(box, installer, *args):
    if installer == "pip":
        run(sys.executable, "-m", "pip", "--python", box.python, *args, "--no-input")
    else:
        run(sys.executable, "-m", "uv", "pip", *args, "--python", box.python)


def build_wheel(box):
    # Through an sdist, so that this covers MANIFEST.in too.
    run(sys.executable, "-m", "build", "--no-isolation", box.checkout)
    (wheel,) = box.checkout.glob("dist/*.whl")
    return wheel


@pytest.fixture
def box(tmp_path):
    """An environment with torch and setuptools, but not yet the tool."""
    box = Sandbox.miniature(tmp_path / "a folder")
    box.editable.unlink()
    box.share(path.name for path in SITE.glob("*setuptools*"))
    box.share(["_distutils_hack"])
    return box


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_enable_uninstall(box, installer, source):
    if source == "wheel":
        requirement = build_wheel(box)
    else:
        git(box.checkout, "init")
        commit(box.checkout, "All")
        requirement = f"git+{box.checkout.as_uri()}"
    pip(box, installer, "install", "--no-build-isolation", requirement)
    box.checkout.rename(box.folder / "gone")
    assert box.core() == STOCK
    run(box.python.with_name("torch-patches"), "enable")
    assert box.core() == PATCHED
    assert "setup.py develop" in box.refused("save")
    pip(box, installer, "uninstall", "torch-patches", *["--yes"] * (installer == "pip"))
    assert box.run("-c", "pass").stderr == ""
    result = box.run("-c", "import torch; print(torch.core.a)")
    assert (result.stdout, result.stderr.count("stock torch")) == ("stock\n", 1)
    (box.site / "torch-patches.pth").unlink()  # as the warning suggests
    assert box.core() == STOCK


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_setup_py_develop(box, installer):
    if installer == "pip":
        box.share(path.name for path in SITE.glob("pip*"))
    env = {"PATH": f"{sys.prefix}/bin:/usr/local/bin:/usr/bin:/bin"}
    for _ in range(2):
        run(box.python, "setup.py", "develop", cwd=box.checkout, env=env)
    assert (box.core(), box.status()["tree"]) == (PATCHED, str(box.work))
    run(box.python.with_name("torch-patches"), "save")


WORKERS = """
import torch
from torch._inductor.compile_worker.subproc_pool import SubprocPool

if __name__ == "__main__":
    pool = SubprocPool(1)
    print(torch.__file__)
    print(pool.submit(eval, "__import__('torch').__file__").result())
    pool.shutdown()
    print(torch.compile(lambda x: x.sin() * 2)(torch.zeros(1)).item())
    print(torch.compiler.is_fullgraph_compiling())
"""


def test_real_series_in_torchrun_and_inductor_workers(real):
    wheel = build_wheel(real)
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("torch_patches") for name in archive.namelist())
        shipped = {name.partition("/data/")[2] for name in archive.namelist()}
    assert shipped >= {str(p.relative_to(ROOT)) for p in ROOT.glob("patches/**/*.*")}
    real.editable.unlink()
    pip(real, "uv", "install", "--no-deps", wheel)
    real.tool("enable")
    write(real.folder, {"job.py": WORKERS})
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    # A precompiled header would be made anew for this tree, and be left behind.
    env = {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    output = real.run(
        *torchrun, "job.py", env=env | {"TORCHINDUCTOR_VEC_ISA_OK": "1"}
    ).stdout.splitlines()
    patched = f"{real.status()['tree']}/torch/__init__.py"
    assert output == [patched, patched, "0.0", "False"]


def test_real_series_is_stored_as_save_writes_it(real):
    real.tool("develop")
    git(real.work, "update-ref", "refs/tags/saved", "torch-2.16.0")
    stored = real.series()
    for path in series.contents(series.read()):
        (real.checkout / path).unlink()
    write(real.checkout, {"patches/series": ""})
    real.tool("save")
    saved = real.series()
    assert series.order(saved.pop(series.ORDER).decode()) == [
        p.name for p in series.read()
    ]
    del stored[series.ORDER]
    assert saved == stored


def test_every_file_belongs_to_a_patch_with_tests():
    patches = series.read()
    patterns = "patches/*", "torch/**/*.py", "test/dynamo/*.py", "test/inductor/*.py"
    stored = {
        str(p.relative_to(ROOT)) for pattern in patterns for p in ROOT.glob(pattern)
    }
    assert stored - {checkout_edits.FOLDER} == set(series.contents(patches))
    for patch in patches:
        tests = [path for path in patch.new_files if Path(path).match("test_*.py")]
        assert tests and all(path in patch.body for path in tests), patch.name
        assert patch.subject.startswith("["), patch.name


def test_pytest_says_when_the_series_is_off():
    command = (
        sys.executable,
        "-m",
        "pytest",
        "test/inductor/test_compiled_autograd_context.py",
    )
    options = "-x", "-k", "bad_arguments", "-p", "no:cacheprovider"
    result = run(
        *command, *options, cwd=ROOT, env={"TORCH_PATCHES": "off"}, check=False
    )
    assert "The series is off" in result.stdout
