import sys
import zipfile

import pytest
from sandbox import PATCHED, record_entry, run, torch_files, torch_wheel


def build(box, wheel, name="out"):
    box.tool("wheel", wheel, "--output", box.folder / name)
    (result,) = (box.folder / name).iterdir()
    return result


@pytest.mark.parametrize(
    "version, local", [("2.16.0", "+patches"), ("2.16.0+cpu", "+cpu.patches")]
)
def test_contents(box, version, local):
    wheel = torch_wheel(box.folder, version)
    result = build(box, wheel)
    assert result.read_bytes() == build(box, wheel, "again").read_bytes()
    new_version = result.name.split("-")[1]
    assert new_version.startswith(f"2.16.0{local}")
    info = f"torch-{new_version}.dist-info"
    with zipfile.ZipFile(result) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert f"Version: {new_version}\n".encode() in files[f"{info}/METADATA"]
    assert "torch/extra.py" in files and "test/dynamo/test_c.py" not in files
    record = files.pop(f"{info}/RECORD").decode().splitlines()
    rows = [f"{name},{record_entry(content)}" for name, content in files.items()]
    assert record == [*rows, f"{info}/RECORD,,"]


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installs_and_satisfies_the_base(box, installer):
    files = torch_files()
    data = "torch-2.16.0.data/data/share/torch.txt"
    files["torch-2.16.0.dist-info/RECORD"] += f"{data},{record_entry(b'text')}\n"
    result = build(box, torch_wheel(box.folder, files=files | {data: "text"}))
    with zipfile.ZipFile(result) as archive:
        assert f"torch-{result.name.split('-')[1]}.data/data/share/torch.txt" in (
            archive.namelist()
        )
    box.remove_torch()
    install = {
        "pip": ["pip", "--isolated", "--python", box.python, "install"],
        "uv": ["uv", "pip", "install", "--python", box.python],
    }[installer]
    for requirement in (result, "torch==2.16.0"):
        run(
            sys.executable,
            "-m",
            *install,
            "--no-index",
            requirement,
            env={"PIP_CONFIG_FILE": "/dev/null"},
        )
        assert box.core() == PATCHED
    assert (box.folder / "env/share/torch.txt").read_text() == "text"
    assert "already patched" in box.refused("enable")


def truncated(box):
    wheel = torch_wheel(box.folder)
    wheel.write_bytes(wheel.read_bytes()[:-40])
    return wheel


def corrupted(box):
    wheel = torch_wheel(box.folder)
    content = bytearray(wheel.read_bytes())
    content[content.index(b"torch/lazy.py") + 16] ^= 0xFF
    wheel.write_bytes(content)
    return wheel


@pytest.mark.parametrize(
    "make, message",
    [
        (truncated, "truncated or damaged"),
        (corrupted, "truncated or damaged"),
        (lambda box: torch_wheel(box.folder, "2.15.0"), "is 2.15.0, but"),
        (lambda box: build(box, torch_wheel(box.folder), "first"), "already patched"),
        (
            lambda box: torch_wheel(box.folder, files={"a.py": ""}),
            "not a wheel of torch",
        ),
        (
            lambda box: torch_wheel(
                box.folder, files=torch_files() | {"torch/lazy.py": ""}
            ),
            "torch/lazy.py was edited",
        ),
        (lambda box: box.folder / "missing.whl", "is not a file"),
    ],
)
def test_refusals_leave_no_file(box, make, message):
    assert message in box.refused("wheel", make(box), "--output", box.folder / "out")
    assert list(box.folder.glob("out/*")) == []
