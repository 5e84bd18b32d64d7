"""What the input checks of an exported module cost, on a call and on a second export."""

import argparse
import gc
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, export


class FirstAndLast(torch.nn.Module):
    """One op for any number of inputs, so that the checks are all that grows."""

    def forward(self, xs: list[Tensor]) -> Tensor:
        return xs[0] + xs[-1]


def example(count: int) -> tuple[list[Tensor], Any]:
    return [torch.randn(4, 8) for _ in range(count)], ([{0: Dim("n", max=64)}] * count,)


def seconds(fn: Callable[[], object], number: int = 1) -> float:
    return timeit.Timer(fn, timer=time.process_time).timeit(number)


def call_ratios(count: int) -> tuple[float, float]:
    xs, shapes = example(count)
    program = export(FirstAndLast(), (xs,), dynamic_shapes=shapes)
    bare, default, hooked = (
        program.graph_module,
        program.module(),
        program.module(False),
    )
    calls = lambda: bare(*xs), lambda: default(xs), lambda: hooked(xs)
    turns = [[seconds(call, 30) for call in calls] for _ in range(30)]
    return (
        statistics.median(b / a for a, b, _ in turns),
        statistics.median(c / b for _, b, c in turns),
    )


def export_seconds(count: int, strict: bool, turns: int) -> tuple[float, float]:
    """The time of a second export, and that over the time of the first."""
    xs, shapes = example(count)

    def exported(module: torch.nn.Module) -> torch.export.ExportedProgram:
        return export(module, (xs,), dynamic_shapes=shapes, strict=strict)

    module = exported(FirstAndLast()).module()
    gc.collect()
    pairs = [
        (seconds(lambda: exported(FirstAndLast())), seconds(lambda: exported(module)))
        for _ in range(turns)
    ]
    return statistics.median(b for _, b in pairs), statistics.median(
        b / a for a, b in pairs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--retrace",
        type=int,
        nargs="*",
        default=[10, 100, 1000],
        help="numbers of inputs",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(
        f"\n{'Inputs':>6}{'Call over bare graph':>24}{'check_guards=False over that':>32}"
    )
    for count in (1, 10, 100):
        default, hooked = call_ratios(count)
        print(f"{count:6}{default:24.1f}{hooked:32.2f}", flush=True)
    print(f"\n{'Inputs':>6}{'Strict':>8}{'Second export, s':>18}{'Over the first':>16}")
    for count in args.retrace:
        for strict in (False, True):
            second, ratio = export_seconds(count, strict, 3 if count < 1000 else 1)
            print(f"{count:6}{strict!s:>8}{second:18.2f}{ratio:16.2f}", flush=True)


if __name__ == "__main__":
    main()
