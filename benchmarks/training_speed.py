"""A backward's time, compile time and peak memory, over eager's.

A stock and a patched process take turns, and each compares with its own eager backward.
"""

import argparse
import contextlib
import itertools
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from measuring import (
    clock,
    OutOfTime,
    parse_args,
    peak_bytes,
    RUNS,
    same_gradients,
    start_process as start_process,
    time_limit,
    wait_clock,
    worker,
)
from training_chart import draw_backwards
from training_workloads import DYNAMIC, WORKLOADS

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters


# Each way to compile, and the value of TORCH_PATCHES in its process
VARIANTS = {"torch.compile": "off", "Stock": "off", "Series": "on"}
TURNS = 20


class Trial:
    """One model, in the process that runs it."""

    def __init__(
        self, workload: str, depth: int, variant: str | None, device: str
    ) -> None:
        torch.manual_seed(0)
        self.device = torch.device(device)
        self.model = self.forward = WORKLOADS[workload][0](depth).to(device)
        self.dynamic = workload == DYNAMIC
        self.compiler = torch.compile if variant in ("Stock", "Series") else None
        if variant == "torch.compile":
            self.forward = torch.compile(self.model, dynamic=self.dynamic)

    def clock(self) -> float:
        return clock(self.device)

    def step(self) -> float:
        """Runs a forward and a backward, and gives the seconds of the backward."""
        self.model.zero_grad()
        torch.manual_seed(0)
        loss = self.forward()
        context = contextlib.nullcontext()
        if self.compiler is not None:
            context = compiled_autograd._enable(self.compiler, dynamic=self.dynamic)
        with context:
            start = self.clock()
            loss.backward()
            return self.clock() - start

    def peak_bytes(self) -> int:
        self.model.zero_grad()
        return peak_bytes(self.step, self.device)


@dataclass
class Result:
    compile_seconds: float
    graphs: int
    memory: float
    right: bool
    time: float = 0.0


_trials: dict[str, tuple[Trial, Trial]] = {}


def forget() -> None:
    _trials.clear()
    torch._dynamo.reset()


def prepare(
    workload: str, depth: int, variant: str, args: argparse.Namespace
) -> Result | None:
    """Gives None if the compile takes too long."""
    eager, trial = _trials[variant] = tuple(  # type: ignore[assignment]
        Trial(workload, depth, how, args.device) for how in (None, variant)
    )
    eager.step()
    counters.clear()
    start = wait_clock(eager.device)
    try:
        with time_limit(args.compile_limit):
            trial.step()
    except OutOfTime:
        return None
    seconds, graphs = (
        wait_clock(eager.device) - start,
        counters["stats"]["unique_graphs"],
    )
    # A compiled forward draws other random numbers.
    right = trial.compiler is None or same_gradients(trial.model, eager.model)
    trial.step()
    return Result(seconds, graphs, trial.peak_bytes() / eager.peak_bytes(), right)


def run(variant: str) -> float:
    # The second of two steps finds the caches as a training loop leaves them.
    turns = [[(t.step(), t.step())[1] for t in _trials[variant]] for _ in range(TURNS)]
    return statistics.median(compiled / eager for eager, compiled in turns)


def measure(
    pools: dict[str, ProcessPoolExecutor],
    workload: str,
    depth: int,
    args: argparse.Namespace,
) -> dict[str, Result]:
    """Leaves out a variant that did not compile in time."""
    for pool in pools.values():
        pool.submit(forget).result()
    results = {
        variant: result
        for variant, pool in pools.items()
        if (result := pool.submit(prepare, workload, depth, variant, args).result())
    }
    runs = [{v: pools[v].submit(run, v).result() for v in results} for _ in range(RUNS)]
    for variant, result in results.items():
        result.time = statistics.median(ratios[variant] for ratios in runs)
    return results


def figures(r: Result) -> str:
    text = f"{r.time:6.2f}{r.memory:8.2f}{r.compile_seconds:12.1f}{r.graphs:8}"
    return text if r.right else f"{text}  WRONG GRADIENTS"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scales", type=int, nargs="+", default=[1, 10], help="multiples of each depth"
    )
    parser.add_argument("--chart", type=Path, help="where to draw the first scale")
    args = parse_args(parser, WORKLOADS, VARIANTS, compile_limit=600)

    with contextlib.ExitStack() as stack:
        states = {VARIANTS[variant] for variant in args.variants}
        by_state = {
            state: stack.enter_context(worker(state, args.device)) for state in states
        }
        pools = {variant: by_state[VARIANTS[variant]] for variant in args.variants}

        print(
            f"\n{'Over eager':34}{'Depth':>6}  {'':14}{'Time':>6}{'Memory':>8}"
            f"{'Compile, s':>12}{'Graphs':>8}"
        )
        times: dict[str, dict[str, float | str]] = {}
        late = f"no compile in {args.compile_limit} s"
        for scale, workload in itertools.product(args.scales, args.workloads):
            depth = WORKLOADS[workload][1] * scale
            results = measure(pools, workload, depth, args)
            for v in pools:
                text = figures(results[v]) if v in results else f"  {late}"
                print(f"{workload:34}{depth:6}  {v:14}{text}", flush=True)
            if scale == args.scales[0]:
                times[workload] = dict.fromkeys(pools, late) | {
                    v: r.time if r.right else "wrong gradients"
                    for v, r in results.items()
                }
    if args.chart:
        draw_backwards(times, args.chart)


if __name__ == "__main__":
    main()
