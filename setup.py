"""The two things that pyproject.toml cannot declare."""

import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Command, setup
from setuptools.command.build_py import build_py


ROOT = Path(__file__).resolve().parent


class BuildPy(build_py):
    """Ships the series as package data: a `torch/` path would land inside real torch."""

    def run(self) -> None:
        if self.editable_mode:
            return
        package = Path(str(self.build_lib), "torch_patches")
        shutil.rmtree(package, ignore_errors=True)  # files of an earlier build
        super().run()
        skipped = shutil.ignore_patterns("__pycache__", ".*")
        for name in ("patches", "backports", "torch", "test"):
            if (ROOT / name).exists():
                shutil.copytree(ROOT / name, package / "data" / name, ignore=skipped)
        shutil.rmtree(package / "data/test/tools", ignore_errors=True)


class Develop(Command):
    description = "install the tool from this checkout, and turn its work tree on"
    user_options = []

    def initialize_options(self) -> None:
        pass

    def finalize_options(self) -> None:
        pass

    def run(self) -> None:
        if not _installed_from_here():
            # An environment made by uv has no pip.
            if importlib.util.find_spec("pip") or not shutil.which("uv"):
                _run(sys.executable, "-m", "pip", "install", *_EDITABLE)
            else:
                _run("uv", "pip", "install", "--python", sys.executable, *_EDITABLE)
        _run(sys.executable, "-m", "torch_patches", "develop")


_EDITABLE = "--quiet", "--no-build-isolation", "--editable", str(ROOT)


def _installed_from_here() -> bool:
    for found in importlib.metadata.distributions(name="torch-patches"):
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        return origin == {"url": ROOT.as_uri(), "dir_info": {"editable": True}}
    return False


def _run(*command: str) -> None:
    if status := subprocess.run(command).returncode:
        sys.exit(status)


setup(cmdclass={"build_py": BuildPy, "develop": Develop})
