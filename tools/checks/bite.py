"""Shows, for each patch, that its tests fail on the series before it and pass with it.

A test whose name starts with `test_pin_` pins what torch does without the patch. A patch
that adds only tests is compared with stock torch.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_patches import install, series, tree
from torch_patches.apply import patched_sources, write
from torch_patches.errors import reported
from torch_patches.series import Patch

from .outcomes import IMPORT, Outcomes, run_file


LOGS = series.ROOT / "build/bite"


def run_tests(
    patch: Patch, applied: Sequence[Patch], stock: install.Install
) -> Outcomes:
    """Runs the tests of `patch` on a torch that has just the patches `applied`."""
    side = "with" if patch in applied else "without"
    print(f"Running the tests of {patch.name} {side} it", flush=True)
    outcomes: Outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tree.build(folder, stock, patched_sources(applied, stock.read))
        env = {
            "TORCH_PATCHES": "off",
            "PYTHONPATH": scratch,
            "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/compiled",
        }
        tests = [path for path in patch.new_files if path.startswith("test/")]
        # A test may import the helpers of an earlier patch.
        for owner in (*applied, patch):
            for path, content in owner.new_files.items():
                if path.startswith("test/"):
                    write(folder / path, content)
        for path in filter(lambda path: Path(path).match("test_*.py"), tests):
            log = LOGS / patch.name / f"{Path(path).stem}.{side}.log"
            results = run_file(folder / path, log, env, ("-p", "no:logging"))
            outcomes |= {f"{path}::{test}": result for test, result in results.items()}
    return outcomes


def baseline(patches: Sequence[Patch], index: int) -> Sequence[Patch]:
    """The patches on which the tests of this one must fail."""
    patch = patches[index]
    only_tests = all(path.startswith("test/") for path in patch.new_files)
    return () if only_tests and not patch.edits else patches[:index]


def judge(before: Outcomes, after: Outcomes) -> tuple[int, int, list[str]]:
    """The number of tests that bite, the number of pins, and what is wrong."""
    biting, pins, problems = 0, 0, []
    for test, outcome in after.items():
        without = before.get(test, before.get(f"{test.partition('::')[0]}::{IMPORT}"))
        if outcome == "failed":
            problems.append(f"fails with the patch: {test}")
        elif outcome == "skipped":
            continue
        elif "::test_pin_" in test:
            pins += 1
            if without != "passed":
                problems.append(f"is marked as a pin, but needs the patch: {test}")
        elif without == "failed":
            biting += 1
        else:
            problems.append(f"does not fail without the patch, and is no pin: {test}")
    if not biting:
        problems.append("no test fails without the patch and passes with it")
    return biting, pins, problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="checks.bite", description=__doc__)
    parser.add_argument("patches", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    stock, patches = install.base(), series.read()
    chosen = series.named(patches, args.patches) if args.patches else patches

    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            patch.name: [
                pool.submit(run_tests, patch, applied, stock)
                for applied in (baseline(patches, i), patches[: i + 1])
            ]
            for i, patch in enumerate(patches)
            if patch in chosen
        }
    verdicts = {name: judge(a.result(), b.result()) for name, (a, b) in runs.items()}
    print(f"Logs are in {LOGS}\n\n{'Patch':40}{'Bite':>6}{'Pins':>6}")
    for name, (biting, pins, problems) in verdicts.items():
        print(f"{name:40}{biting:6}{pins:6}", *problems, sep="\n    ")
    return 1 if any(problems for _, _, problems in verdicts.values()) else 0


if __name__ == "__main__":
    sys.exit(reported(main))
