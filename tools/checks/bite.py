"""Shows that each patch's tests fail without it and pass with it, on only what it needs.

A test whose name starts with `test_pin_` pins what torch does without the patch. A patch
that adds only tests is compared with stock torch. A failure to import, or to find a
name, counts only if the patch adds that name.
"""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import as_completed, ThreadPoolExecutor
from functools import cache, partial

from torch_patches import install, series
from torch_patches.errors import Refusal, reported
from torch_patches.files import locked
from torch_patches.series import Patch

from . import closures
from .bite_runs import LOGS, Runner
from .outcomes import IMPORT, Outcomes, Report


# How Python, torch's config modules and mock.patch report a name that is not there.
_MISSING = re.compile(
    r"(?:No module named '|cannot import name '|module '[\w.]+' has no attribute '"
    r"|does not have the attribute '|AttributeError: (?=[\w.]+ does not exist))([\w.]+)"
)


def baseline(patches: Sequence[Patch], index: int) -> Sequence[Patch]:
    """The patches on which the tests of this one must fail."""
    patch = patches[index]
    only_tests = all(path.startswith("test/") for path in patch.new_files)
    if only_tests and not patch.edits:
        return ()
    return series.closure(patches, [patch])[:-1]


def sort_failures(
    before: Report, adds: Callable[[str], bool]
) -> tuple[set[str], dict[str, str]]:
    """The tests that lack a name of the patch's, and why each failure is void that is."""
    by_name, void = set(), {}
    for test, (outcome, message) in before.items():
        missing = _MISSING.search(message) if outcome == "failed" else None
        if missing and adds(missing[1].rpartition(".")[2]):
            by_name.add(test)
        elif missing:
            void[test] = f"lacks {missing[1]}, which the patch does not add"
        elif test.endswith(IMPORT) and outcome == "failed":
            void[test] = "cannot be imported"
    return by_name, void


def judge(
    before: Outcomes, after: Outcomes, void: Mapping[str, str] | None = None
) -> tuple[int, int, list[str]]:
    """The number of tests that bite, the number of pins, and what is wrong."""
    biting, pins, problems = 0, 0, []
    for test, outcome in after.items():
        earlier = _counterpart(test, before)
        without = before.get(earlier)
        if outcome == "failed":
            problems.append(f"fails with the patch and what it needs: {test}")
        elif outcome == "skipped":
            continue
        elif "::test_pin_" in test:
            pins += 1
            if without != "passed":
                problems.append(f"is marked as a pin, but needs the patch: {test}")
        elif void and earlier in void:
            problems.append(f"fails only because it {void[earlier]}: {earlier}")
        elif without == "failed":
            biting += 1
        else:
            problems.append(f"does not fail without the patch, and is no pin: {test}")
    if not biting:
        problems.append("no test fails without the patch and passes with it")
    return biting, pins, list(dict.fromkeys(problems))


def _counterpart(test: str, before: Mapping[str, object]) -> str:
    return test if test in before else f"{test.partition('::')[0]}::{IMPORT}"


def _check(
    runner: Runner, closure: Sequence[Patch], without: str, with_it: str
) -> tuple[str, list[str]]:
    """A patch's row of the table, and its problems."""
    name = closure[-1].name
    try:
        before = runner.run(closure[-1], with_it, without, "without")
        after = runner.run(closure[-1], with_it, with_it, "with")
    except Refusal as error:
        return name, [str(error)]
    adds = cache(partial(runner.trees.adds, without, with_it))
    by_name, void = sort_failures(before, adds)
    old, new = ({t: o for t, (o, _) in side.items()} for side in (before, after))
    biting, pins, problems = judge(old, new, void)
    passed = (
        test for test in new if new[test] == "passed" and "::test_pin_" not in test
    )
    named = sum(_counterpart(test, before) in by_name for test in passed)
    return f"{name:44}{len(closure) - 1:6}{biting:6}{named:9}{pins:6}", problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="checks.bite", description=__doc__)
    parser.add_argument("patches", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--again", action="store_true", help="use no cached result")
    parser.add_argument(
        "--apply-only", action="store_true", help="only apply each on what it needs"
    )
    args = parser.parse_intermixed_args()
    stock, patches = install.base(), series.read()
    chosen = series.named(patches, args.patches) if args.patches else patches
    LOGS.mkdir(parents=True, exist_ok=True)
    failed = []

    with closures.trees(patches, stock) as trees:
        work = {}
        for patch in chosen:
            closure = series.closure(patches, [patch])
            try:
                with_it = trees.of(closure)
                without = trees.of(baseline(patches, patches.index(patch)))
                work[patch.name] = closure, without, with_it
            except Refusal as error:
                failed.append(patch.name)
                print(error, flush=True)
        if not args.apply_only:
            print(f"{'Patch':44}{'Needs':>6}{'Bite':>6}{'By name':>9}{'Pins':>6}")
            runner = Runner(trees, args.jobs, again=args.again)
            with locked(LOGS), ThreadPoolExecutor(args.jobs) as pool:
                runs = {pool.submit(_check, runner, *work[name]): name for name in work}
                try:
                    for run in as_completed(runs):
                        row, problems = run.result()
                        print(row, *problems, sep="\n    ", flush=True)
                        failed += [runs[run]] * bool(problems)
                finally:
                    pool.shutdown(cancel_futures=True)
            print(f"Logs are in {LOGS}")
    print(f"{len(failed)} of {len(chosen)} patches have a problem", *failed, sep="\n  ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(reported(main))
