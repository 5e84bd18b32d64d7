"""Runs the series' tests as the port of the installed torch has them.

A port may adapt a test, or leave it out with its patch, so the tests are written to
build/tests and run there. Arguments go to pytest, with `checks.port_plugin` loaded.
"""

import os
import shutil
import sys
from pathlib import Path

from torch_patches import install, ports, series
from torch_patches.errors import reported
from torch_patches.files import write_all


_UNPATCHED = (
    "pyproject.toml",
    "test/conftest.py",
    "test/clients/*.py",
    "test/fake_cuda/*.py",
)


def write_tests(folder: Path) -> None:
    stock, patches = install.find(), series.read()
    port = ports.require(stock.version, "the installed torch")
    files = port.files(patches, stock.read) if port.folder else port.new_files(patches)
    # conftest.py tells by the new modules in torch/ whether the series is on.
    new = {path: data for path, data in files.items() if path not in stock.hashes}
    for path in (path for name in _UNPATCHED for path in series.ROOT.glob(name)):
        new[path.relative_to(series.ROOT).as_posix()] = path.read_bytes()
    shutil.rmtree(folder, ignore_errors=True)
    write_all(folder, {path: data for path, data in new.items() if data is not None})


def main() -> None:
    folder = series.ROOT / "build/tests" / Path(sys.prefix).name.removeprefix(".venv-")
    write_tests(folder)
    os.chdir(folder)
    options = "-p", "checks.port_plugin", "-n", "auto", "--maxprocesses", "8"
    command = "-m", "pytest", *options, "--dist", "loadfile", *sys.argv[1:]
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    sys.exit(reported(main))
