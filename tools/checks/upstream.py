"""Runs PyTorch's own tests on stock and patched torch, and fails on any that is lost."""

import argparse
import hashlib
import importlib.metadata
import json
import os
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torch_patches import overlay, series
from torch_patches.errors import Refusal, reported
from torch_patches.files import replace_file

from . import upstream_suite
from .outcomes import IMPORT, Outcomes, run_file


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
        packages = {(d.name, d.version) for d in importlib.metadata.distributions()}
        packages = {package for package in packages if package[0] != "torch-patches"}
        facts = file, self.options, sys.version, sorted(packages)
        key = hashlib.sha256(repr(facts).encode())
        # Test files import each other.
        for path in sorted(self.tests.rglob("*.py")):
            key.update(path.read_bytes())
        return key.hexdigest()[:32]


def read_changes(path: Path, patches: list[str]) -> set[str]:
    """The tests whose expectation a patch changes on purpose."""
    changes = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("change", [])
    for change in changes:
        if change.keys() != {"test", "patch", "reason"}:
            raise Refusal(f"{path}: {change} needs a test, a patch and a reason")
        if change["patch"] not in patches:
            raise Refusal(f"{path}: the series has no patch {change['patch']}")
    return {change["test"] for change in changes}


def compare(results: dict[str, tuple[Outcomes, Outcomes]], changes: set[str]) -> bool:
    """Prints the table, and returns whether the lost tests are just the listed ones."""
    problems = []
    print(f"\n{'File':38}{'Tests':>7}{'Stock':>7}{'Patched':>9}{'Lost':>6}")
    for file, (stock, patched) in results.items():
        before, after = (
            {f"{file}::{test}" for test, outcome in side.items() if outcome == "passed"}
            for side in (stock, patched)
        )
        lost = before - after
        print(f"{file:38}{len(stock):7}{len(before):7}{len(after):9}{len(lost):6}")
        problems += [f"passes only on stock: {test}" for test in lost - changes]
        problems += [f"listed as changed, but passes: {t}" for t in after & changes]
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
    patches = [name for p in series.read() for name in (p.name, *p.formerly)]
    changes = read_changes(HERE / "upstream_changes.toml", patches)
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "torch-patches")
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

    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            file: (
                pool.submit(suite.stock, file),
                pool.submit(suite.run, file, "patched"),
            )
            for file in dict.fromkeys(files)
        }
    results = {file: (a.result(), b.result()) for file, (a, b) in runs.items()}
    print(f"Logs are in {logs}")
    return 0 if compare(results, changes) else 1


if __name__ == "__main__":
    sys.exit(reported(main))
