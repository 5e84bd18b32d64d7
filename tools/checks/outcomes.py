"""Runs one test file and reports what became of each test in it."""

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

# The name under which a file that fails to import is reported.
IMPORT = "(import)"

# Inductor otherwise probes the CPU's vector units again for each test's fresh cache.
_QUICK = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1"}


def run_file(
    file: Path, log: Path, env: Mapping[str, str], options: Sequence[str] = ()
) -> Outcomes:
    """Maps `Class::test` to its outcome. pytest's own output goes to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        report = Path(scratch, "report.xml")
        command = [
            *(sys.executable, "-m", "pytest", file, "-c", os.devnull, "--noconftest"),
            *("--rootdir", file.parent, "--junitxml", report, "--tb=short"),
            *("-p", "no:cacheprovider", "--timeout=600"),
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


def _read_report(report: Path) -> Outcomes:
    outcomes: Outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        owner = case.attrib["classname"].rpartition(".")[2]
        name = f"{owner}::{case.attrib['name']}" if owner else IMPORT
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            outcomes[name] = "failed"
        else:
            outcomes.setdefault(name, "skipped" if "skipped" in tags else "passed")
    return outcomes
