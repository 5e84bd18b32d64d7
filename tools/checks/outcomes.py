"""Runs one test file and reports what became of each test in it."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import pytest

from torch_patches.errors import Refusal


Outcome = Literal["passed", "failed", "skipped"]
Outcomes = dict[str, Outcome]
Report = dict[str, tuple[Outcome, str]]  # with the error of a failure

# The name under which a file that fails to import is reported.
IMPORT = "(import)"

_QUICK = {
    "OMP_NUM_THREADS": "1",
    # Inductor otherwise probes the CPU's vector units again for each test's fresh cache.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    # Other packages' plugins take most of pytest's start-up.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def cache_folder() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "torch-patches")


def environment() -> tuple[str, list[tuple[str, str]]]:
    """What a cached outcome depends on, besides the test and the patches."""
    packages = {(d.name, d.version) for d in importlib.metadata.distributions()}
    return sys.version, sorted(p for p in packages if p[0] != "torch-patches")


def run_file(
    file: Path, log: Path, env: Mapping[str, str], options: Sequence[str] = ()
) -> Outcomes:
    """Maps `Class::test` to its outcome. pytest's own output goes to `log`."""
    report = report_file(file, log, env, options)
    return {test: outcome for test, (outcome, _) in report.items()}


def report_file(
    file: Path, log: Path, env: Mapping[str, str], options: Sequence[str] = ()
) -> Report:
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        report = Path(scratch, "report.xml")
        command = [
            *(sys.executable, "-m", "pytest", file, "-c", os.devnull, "--noconftest"),
            *("--rootdir", file.parent, "--junitxml", report, "--tb=short"),
            *("-p", "xdist", "-p", "timeout", "--timeout=600"),
            # The second collects garbage five times at exit, which takes seconds.
            *("-p", "no:cacheprovider", "-p", "no:unraisableexception"),
            # In a worker, so that a test that kills its process fails alone.
            *("-n", "1", "--max-worker-restart=100"),
            *options,
        ]
        result = subprocess.run(
            [str(word) for word in command],
            cwd=scratch,
            env={**_QUICK, **os.environ, **env},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        if result.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise Refusal(f"pytest could not run {file}: see {log}")
        return _read_report(report)


def _read_report(report: Path) -> Report:
    outcomes: Report = {}
    for case in ElementTree.parse(report).iter("testcase"):
        owner = case.attrib["classname"].rpartition(".")[2]
        name = f"{owner}::{case.attrib['name']}" if owner else IMPORT
        errors = [child for child in case if child.tag in ("failure", "error")]
        if errors:
            # The message of a file that fails to import is only "collection failure".
            text = errors[0].get("message") if owner else errors[0].text
            outcomes[name] = "failed", (text or "")[-4000:]
        else:
            skipped = case.find("skipped") is not None
            outcomes.setdefault(name, ("skipped" if skipped else "passed", ""))
    return outcomes
