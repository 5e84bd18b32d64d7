"""A virtual environment and a checkout of the project, for one test to change."""

import base64
import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

from torch_patches import series
from torch_patches.apply import edited_paths


ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")
SITE = Path(sysconfig.get_path("purelib"))

CORE = "".join(f"{name} = 'stock'\n" for name in "abcdefghijkl")
TORCH = {
    "torch/__init__.py": "from . import core\n",
    "torch/core.py": CORE,
    "torch/lazy.py": "value = 'lazy'\n",
    "torch/_dynamo/__init__.py": "",
    "torch/lib/libtorch.so": "binary",
}
# Each patch's subject, trailers, new files, and the name in core.py that it sets.
SERIES = {
    "first": ("[core] Set a", "", {"torch/extra.py": "x = 1\n"}, "a"),
    "second": (
        "[core] Set c",
        "Needs: first\n",
        {"test/dynamo/test_c.py": "c = 1\n"},
        "c",
    ),
    "third": ("[core] Set l", "", {}, "l"),
}


def run(*command, cwd=None, env=None, check=True):
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def git(folder, *args):
    return run("git", *args, cwd=folder).stdout.rstrip("\n")


def commit(folder, message, files=()):
    write(folder, dict(files))
    git(folder, "add", "--all")
    git(folder, "commit", "--message", message)


def log(folder, form="%s", commits="main.."):
    return git(folder, "log", "--reverse", f"--format={form}", commits).splitlines()


def released(name, folder, branch):
    """Restores a repository that an earlier release of the tool made."""
    run("git", "init", f"--initial-branch={branch}", folder)
    with (RELEASED / f"{name}.fast-export").open("rb") as stream:
        command = ["git", "fast-import", "--quiet"]
        subprocess.run(command, cwd=folder, stdin=stream, check=True)
    git(folder, "reset", "--hard")
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def snapshot(folder, *patterns):
    paths = (path for pattern in patterns or ["**/*"] for path in folder.glob(pattern))
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.is_file()}


def refusal(result):
    """The one line with which a command has failed."""
    assert result.returncode == 1, result.stdout + result.stderr
    (line,) = result.stderr.splitlines()
    return line


def torch_files(version="2.16.0", **changes):
    info = f"torch-{version}.dist-info"
    files = TORCH | {f"torch/{name}.py": text for name, text in changes.items()}
    files["torch/version.py"] = f"__version__ = {version!r}\n"
    files[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
    )
    files[f"{info}/WHEEL"] = (
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    rows = [f"{name},{record_entry(text.encode())}\n" for name, text in files.items()]
    return files | {f"{info}/RECORD": "".join(rows) + f"{info}/RECORD,,\n"}


def record_entry(content):
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
    return f"sha256={digest.decode()},{len(content)}"


def torch_wheel(folder, version="2.16.0", files=None):
    path = folder / f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in (files or torch_files(version)).items():
            archive.writestr(name, text)
    return path


@functools.cache
def miniature_series():
    stored = {"patches/series": "".join(f"{name}\n" for name in SERIES)}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        git(scratch, "init")
        commit(scratch, "base", TORCH)
        for name, (subject, needs, files, variable) in SERIES.items():
            old, new = f"{variable} = 'stock'", f"{variable} = '{name}'"
            edit(scratch / "torch/core.py", old, new)
            diff = run("git", "diff", "--full-index", cwd=scratch).stdout
            commit(scratch, name)
            trailers = needs + "".join(f"New-File: {path}\n" for path in files)
            text = "From: torch-patches <torch-patches@localhost>\n"
            text += f"Subject: {subject}\n\nWhy {name}.\n\n"
            text += (trailers and f"{trailers}\n") + f"---\n{diff}"
            stored |= files | {f"patches/{name}.patch": text}
    return stored


class Sandbox:
    def __init__(self, folder):
        self.folder = folder
        self.checkout = folder / "checkout"
        self.work = self.checkout / "worktree"
        self.python = folder / "env/bin/python"
        venv.create(folder / "env", symlinks=True)
        self.site = folder / "env" / SITE.relative_to(sys.prefix)
        self.copy("tools/torch_patches", "setup.py", "pyproject.toml", "README.md")
        self.copy("MANIFEST.in", ".gitignore", "CMakeLists.txt")
        # What an editable install amounts to.
        self.editable = self.site / "__editable__.pth"
        self.editable.write_text(
            f"import sys; sys.path.append({str(self.checkout / 'tools')!a})\n"
        )

    @classmethod
    def miniature(cls, folder):
        self = cls(folder)
        self.install_torch()
        write(self.checkout, miniature_series())
        return self

    @classmethod
    def real(cls, folder):
        self = cls(folder)
        self.copy("patches", "backports", "torch", "test")
        self.share(
            path.name for path in SITE.iterdir() if not path.match("*torch?patches*")
        )
        return self

    def copy(self, *names):
        for name in names:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, self.checkout / name)
            else:
                shutil.copy(ROOT / name, self.checkout / name)

    def share(self, names):
        """Gives this environment packages of the one that runs the tests."""
        for name in names:
            (self.site / name).symlink_to(SITE / name)

    def install_torch(self, version="2.16.0", **changes):
        self.remove_torch()
        write(self.site, torch_files(version, **changes))

    def remove_torch(self):
        for path in [*self.site.glob("torch"), *self.site.glob("torch-*.dist-info")]:
            shutil.rmtree(path)

    def run(self, *args, **options):
        return run(self.python, *args, cwd=self.folder, **options)

    def tool(self, *args, **options):
        return self.run("-m", "torch_patches", *args, **options)

    def refused(self, *args, **options):
        return refusal(self.tool(*args, check=False, **options))

    def status(self, **options):
        return json.loads(self.tool("status", "--json", **options).stdout)

    def core(self, **options):
        """What a new process sees of the three patches. It must not warn."""
        code = "from torch.core import *; print(a, c, l)"
        result = self.run("-B", "-c", code, **options)
        assert result.stderr == ""
        return result.stdout.strip()

    def series(self):
        return snapshot(self.checkout, "patches/*", "torch/**/*", "test/**/*")

    def mark(self, name, *trailers):
        """Adds trailers to a patch of the miniature series."""
        lines = "".join(f"{trailer}\n" for trailer in trailers)
        edit(self.checkout / f"patches/{name}.patch", "\n---\n", f"\n{lines}\n---\n")

    def rename(self, old, new):
        """Gives a patch of the miniature series another name and subject."""
        patches = self.checkout / "patches"
        edit(patches / f"{old}.patch", "Subject: [core]", f"Subject: [{new}]")
        (patches / f"{old}.patch").rename(patches / f"{new}.patch")
        edit(patches / "series", f"{old}\n", f"{new}\n")

    def pytorch(self):
        """A stand-in for a checkout of PyTorch."""
        folder = self.folder / "pytorch"
        folder.mkdir()
        git(folder, "init", "--initial-branch=main")
        commit(folder, "PyTorch", self.pytorch_files())
        return folder

    def pytorch_files(self):
        """Of the real torch, only the files that the series edits."""
        if not (self.site / "torch").is_symlink():
            return TORCH
        paths = {"torch/_dynamo/__init__.py", *edited_paths(series.read())}
        return {p: (SITE / p).read_text() for p in paths if (SITE / p).exists()}


STOCK, PATCHED = "stock stock stock", "first second third"
