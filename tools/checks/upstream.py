"""Runs PyTorch's own tests on stock and patched torch, and fails on any that is lost.

The patched side runs the tests as the series' files in patches/checkout change them.
"""

import argparse
import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from torch_patches import checkout_edits, overlay, series
from torch_patches.checkout_edits import Edit
from torch_patches.errors import Refusal, reported
from torch_patches.files import replace_file
from torch_patches.git import Git, GitError

from . import upstream_suite
from .outcomes import cache_folder, environment, IMPORT, Outcomes, run_file


HERE = Path(__file__).parent

# Slowest first, so that the workers finish together.
FILES = (
    "inductor/test_compiled_autograd",
    "export/test_retraceability",
    "export/test_export",
    "dynamo/test_misc",
    "test_autograd",
    "inductor/test_auto_functionalize",
    "dynamo/test_activation_checkpointing",
    "test_custom_ops",
    "dynamo/test_export",
    "export/test_serialize",
    "dynamo/test_autograd_function",
    "dynamo/test_decorators",
    "export/test_unflatten",
    "dynamo/test_recompiles",
)


@dataclass(frozen=True)
class Suite:
    tests: Path
    options: tuple[str, ...]
    cache: Path
    logs: Path

    def run(self, file: str, side: str) -> Outcomes:
        print(f"Running {file} on {side} torch", flush=True)
        path = self.tests / f"{file}.py"
        # A cold cache: a hit would skip the very code that a patch changes.
        with tempfile.TemporaryDirectory() as compiled:
            env = {
                "TORCH_PATCHES": "off" if side == "stock" else "on",
                "TORCHINDUCTOR_CACHE_DIR": f"{compiled}/inductor",
                "TORCH_EXTENSIONS_DIR": f"{compiled}/extensions",
                "PYTHONPATH": os.pathsep.join([str(HERE.parent), str(self.tests)]),
                "PYTHONHASHSEED": "0",
                # With CI set, PyTorch's tests expect PyTorch's own CI machines.
                "CI": "",
            }
            log = self.logs / side / f"{file}.log"
            return run_file(path, log, env, ("-p", "no:logging", *self.options))

    def stock(self, file: str) -> Outcomes:
        cached = self.cache / f"stock-{self._key(file)}.json"
        if cached.exists():
            return json.loads(cached.read_bytes())
        outcomes = self.run(file, "stock")
        if "passed" not in outcomes.values():
            cause = "cannot be imported" if IMPORT in outcomes else "passes no test"
            raise Refusal(f"{file} {cause} on stock torch: see {self.logs / 'stock'}")
        self.cache.mkdir(parents=True, exist_ok=True)
        replace_file(cached, json.dumps(outcomes, indent=0).encode())
        return outcomes

    def _key(self, file: str) -> str:
        facts = file, self.options, *environment()
        key = hashlib.sha256(repr(facts).encode())
        # Test files import each other.
        for path in sorted(self.tests.rglob("*.py")):
            key.update(path.read_bytes())
        return key.hexdigest()[:32]


def copy_with_edits(tests: Path, folder: Path, edits: Sequence[Edit]) -> list[str]:
    """Makes `folder`/test, and returns a line for each file that an edit does not fit."""
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(tests, folder / "test", symlinks=True, ignore=skipped)
    notes = []
    for edit in edits:
        for path in filter(lambda path: path.startswith("test/"), edit.paths):
            options = "--whitespace=nowarn", f"--include={glob.escape(path)}"
            try:
                Git.plain(folder)("apply", *options, stdin=edit.diff)
            except GitError:
                notes.append(edit.advice(path))
    return notes


def _short(test: str) -> str:
    return test.removeprefix("test/").replace(".py::", "::", 1)


def compare(
    results: dict[str, tuple[Outcomes, Outcomes]],
    replaced: Set[str],
    edited: Set[str] = frozenset(),
) -> bool:
    """Prints the table, and returns whether no test is lost and the edited ones pass."""
    problems = []
    print(f"\n{'File':38}{'Tests':>7}{'Stock':>7}{'Patched':>9}{'Lost':>6}")
    for file, (stock, patched) in results.items():
        before, after = (
            {f"{file}::{test}" for test, outcome in side.items() if outcome == "passed"}
            for side in (stock, patched)
        )
        lost = before - after - replaced
        print(f"{file:38}{len(stock):7}{len(before):7}{len(after):9}{len(lost):6}")
        problems += [f"passes only on stock: {test}" for test in lost]
        problems += [f"listed as replaced, but runs: {t}" for t in after & replaced]
        wanted = {test for test in edited - replaced if test.startswith(f"{file}::")}
        for test in sorted(wanted - after):
            if stock.get(test.partition("::")[2], "passed") != "passed":
                print(
                    f"    not checked, since it does not pass on stock either: {test}"
                )
                wanted.remove(test)
        problems += [f"edited, but does not pass: {t}" for t in wanted - after - lost]
    print(*sorted(problems), sep="\n")
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="checks.upstream", description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="e.g. dynamo/test_misc")
    parser.add_argument(
        "--pytorch", type=Path, help="take the tests from this checkout"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()

    if reason := overlay.why_off():
        raise Refusal(f"{reason}, so there is nothing to compare: run `make setup`")
    edits = checkout_edits.read(series.read())
    cache = cache_folder()
    logs = series.ROOT / "build/upstream"
    if args.pytorch:
        suite = Suite(args.pytorch.resolve() / "test", (), cache, logs)
    else:
        aliases = ("-p", "checks.upstream_aliases")
        suite = Suite(upstream_suite.fetch(cache), aliases, cache, logs)
    files = [file.removeprefix("test/").removesuffix(".py") for file in args.files]
    for file in files:
        if not (suite.tests / f"{file}.py").is_file():
            raise Refusal(f"there is no {file}.py in {suite.tests}")

    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(args.jobs) as pool,
    ):
        for note in copy_with_edits(suite.tests, Path(scratch), edits):
            if not args.pytorch:
                raise Refusal(f"{note} Mend its file in {checkout_edits.FOLDER}.")
            print(note)
        edited = replace(suite, tests=Path(scratch, "test"))
        runs = {
            file: (
                pool.submit(suite.stock, file),
                pool.submit(edited.run, file, "patched"),
            )
            for file in dict.fromkeys(files)
        }
    results = {file: (a.result(), b.result()) for file, (a, b) in runs.items()}
    print(f"Logs are in {logs}")
    replaced = {_short(test) for edit in edits for test in edit.replaced}
    tests = {_short(test) for edit in edits for test in edit.tests}
    return 0 if compare(results, replaced, tests) else 1


if __name__ == "__main__":
    sys.exit(reported(main))
