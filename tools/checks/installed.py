"""Tests and benchmarks the series on the torch that is installed, with no network.

It enables the series in build/installed, an environment that borrows this interpreter's
packages and changes none. Then it runs the tests of one device, and the training
benchmarks on it.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from torch_patches import install, series
from torch_patches.errors import Refusal, reported


FOLDER = series.ROOT / "build/installed"
PYTHON = FOLDER / "bin/python"

_HERE = Path(__file__).parent
_NO_TESTS = 5  # pytest's exit status for a share that has none
_BENCHMARKS = ("training_speed.py", "step_speed.py")


def set_up() -> None:
    install.supported()
    venv.create(FOLDER, symlinks=True, clear=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)}))
    # The stand-ins come last, so that a package which is installed wins.
    paths = [str(_HERE.parent), *filter(None, sys.path[1:]), str(_HERE / "stand_ins")]
    (site / "borrowed.pth").write_text(f"import sys; sys.path += {paths!a}\n")
    if subprocess.run([PYTHON, "-m", "torch_patches", "enable"]).returncode:
        raise Refusal("the series could not be enabled: see the error above")


def commands(args: argparse.Namespace) -> dict[str, list[list[str]]]:
    options = ["--device", args.device, "--part", args.part]
    # Apart, because unittest's assertWarns touches each module that is loaded, and some
    # of transformers 5.17's raise then.
    tests = [
        ["-m", "checks.port_tests", *options, ignored, *shlex.split(args.pytest)]
        for ignored in ("--ignore=test/clients", "--ignore-glob=test/[!c]*")
    ]
    benchmarks = [
        [f"{series.ROOT}/benchmarks/{name}", *options, *shlex.split(args.benchmark)]
        for name in _BENCHMARKS
    ]
    kinds = {"tests": tests, "benchmarks": benchmarks}
    return {args.only: kinds[args.only]} if args.only else kinds


def _part(text: str) -> str:
    found = re.fullmatch(r"([1-9]\d*)/(\d+)", text)
    if found is None or int(found[1]) > int(found[2]):
        raise argparse.ArgumentTypeError(f"{text} is not a part, such as 2/3")
    return text


def main() -> int:
    parser = argparse.ArgumentParser("checks.installed", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=["tests", "benchmarks"])
    parser.add_argument(
        "--part",
        type=_part,
        default="1/1",
        metavar="K/N",
        help="run the Kth of N shares of the test files, and of the workloads",
    )
    for name in ("pytest", "benchmark"):
        text = f"more arguments for it, as in --{name}='...'"
        parser.add_argument(f"--{name}", default="", metavar="ARGS", help=text)
    args = parser.parse_args()
    set_up()
    os.environ["HF_HUB_OFFLINE"] = "1"
    sees = f"import sys, torch; sys.exit(not torch.{args.device}.is_available())"
    if subprocess.run([PYTHON, "-c", sees]).returncode:
        raise Refusal(f"torch sees no {args.device} device: pass --device cpu")
    # A failed test does not cost the benchmarks their turn on the machine.
    statuses = {
        kind: {subprocess.run([PYTHON, *command]).returncode for command in group}
        for kind, group in commands(args).items()
    }
    if statuses.get("tests") == {_NO_TESTS}:
        raise Refusal(
            f"no test for {args.device} was selected: check --part and --pytest"
        )
    return int(any(group - {0, _NO_TESTS} for group in statuses.values()))


if __name__ == "__main__":
    sys.exit(reported(main))
