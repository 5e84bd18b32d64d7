"""A backward's time, compile time and peak memory, over eager's.

A stock and a patched process take turns, and each compares with its own eager backward.
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training_chart import draw
from training_workloads import DYNAMIC, WORKLOADS

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters


# Each way to compile, and the value of TORCH_PATCHES in its process
VARIANTS = {"torch.compile": "off", "Stock": "off", "Series": "on"}
RUNS, TURNS = 5, 20
CHART = Path(__file__).parents[1] / "docs/training.svg"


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
        if self.device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()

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
        """The most that a step has allocated at one time."""
        self.model.zero_grad()
        profile: Any = torch.autograd.profiler.profile(
            profile_memory=True, use_kineto=True
        )
        with profile:
            self.step()
        changes = sorted(
            (event.start_ns(), event.nbytes())
            for event in profile.kineto_results.events()
            if event.name() == "[memory]"
            and event.device_type().name.lower() == self.device.type
        )
        return max(itertools.accumulate(size for _, size in changes))


@dataclass
class Result:
    compile_seconds: float
    graphs: int
    memory: float
    right: bool
    time: float = 0.0


_trials: dict[str, tuple[Trial, Trial]] = {}


class OutOfTime(BaseException):
    """No Exception, which Dynamo might take for a reason to run a frame eagerly."""


def out_of_time(*_: object) -> None:
    raise OutOfTime


def start_process() -> None:
    """Pays for the imports and for Inductor's look at the machine."""
    signal.signal(signal.SIGALRM, out_of_time)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.compile(torch.cos)(torch.ones(64))


def cpu_seconds() -> float:
    """Those of the C++ compiler too."""
    return sum(os.times()[:4])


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
    start = cpu_seconds()
    signal.alarm(args.compile_limit)
    try:
        trial.step()
    except OutOfTime:
        return None
    finally:
        signal.alarm(0)
    seconds, graphs = cpu_seconds() - start, counters["stats"]["unique_graphs"]
    # A compiled forward draws other random numbers.
    right = trial.compiler is None or all(
        torch.allclose(a.grad, b.grad, rtol=1e-3, atol=1e-4)  # type: ignore[arg-type]
        for a, b in zip(trial.model.parameters(), eager.model.parameters())
    )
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
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--scales", type=int, nargs="+", default=[1, 10], help="multiples of each depth"
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)
    )
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)
    )
    parser.add_argument(
        "--compile-limit",
        type=int,
        default=600,
        help="seconds for each; 0 for no limit",
    )
    parser.add_argument(
        "--chart", type=Path, default=CHART, help="where to draw the first scale"
    )
    args = parser.parse_args()
    if args.device != "cpu" and not torch.get_device_module(args.device).is_available():
        parser.error(f"torch sees no {args.device} device")

    with contextlib.ExitStack() as stack:
        by_state: dict[str, ProcessPoolExecutor] = {}
        for state in dict.fromkeys(VARIANTS[variant] for variant in args.variants):
            os.environ["TORCH_PATCHES"] = state
            os.environ["KINETO_LOG_LEVEL"] = "6"  # silent
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = stack.enter_context(
                tempfile.TemporaryDirectory()
            )
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            by_state[state] = stack.enter_context(pool)
            pool.submit(start_process).result()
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
    draw(times, args.chart)


if __name__ == "__main__":
    main()
