"""Runs the series' tests on a release of torch, in an environment of its own.

The environment is .venv-RELEASE-pyX.Y, made from the Python that runs this. The series is
enabled in it as a user would enable it. Other arguments go to pytest.
"""

import argparse
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

from torch_patches import ports, series
from torch_patches.errors import Refusal, reported


# What each release of torch pins for itself.
_PINNED_BY_TORCH = re.compile(
    r"^(torch|triton|setuptools|(nvidia|cuda)-.*?)==.*\n", re.M
)


def requirements(release: str) -> str:
    pins = series.read_text("requirements.txt", "the tests")
    return f"{_PINNED_BY_TORCH.sub('', pins)}torch=={release}\n"


def set_up(release: str) -> Path:
    """Returns the environment's interpreter."""
    ports.require(release, "the torch to test")
    version = "{}.{}".format(*sys.version_info)
    folder = series.ROOT / f".venv-{release}-py{version}"
    python, installed = folder / "bin/python", folder / "requirements.txt"
    wanted = requirements(release)
    if not installed.exists() or installed.read_text() != wanted:
        venv.create(folder, symlinks=True, with_pip=True)
        pins = folder / "wanted.txt"
        pins.write_text(wanted)
        _run(python, "-m", "pip", "install", "--quiet", "--constraint", pins, "uv")
        install = "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"
        _run(python, *install, "-r", pins, "--editable", series.ROOT)
        pins.replace(installed)
    _run(python, "-m", "torch_patches", "enable")
    return python


def _run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        raise Refusal(f"{command[2]} failed: see its error above")


def main() -> int:
    parser = argparse.ArgumentParser("checks.release", description=__doc__)
    parser.add_argument("release", help="such as 2.14.1")
    parser.add_argument("pytest", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    python = set_up(args.release.removeprefix("torch=="))
    os.execv(python, [python, "-m", "checks.port_tests", *args.pytest])


if __name__ == "__main__":
    sys.exit(reported(main))
