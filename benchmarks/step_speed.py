"""The wait for the first training step, and later ones' time and memory over eager's.

Each row gets a process with an empty cache, and then a second one with that cache. A wait
is CPU time, the C++ compiler's included, or wall time on a GPU. It leaves out the imports
and Inductor's look at the machine, which are the same for every row.
"""

import argparse
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import statistics
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

from measuring import (
    clock,
    OutOfTime,
    parse_args,
    peak_bytes,
    RUNS,
    same_gradients,
    start_process,
    time_limit,
    wait_clock,
    worker,
)
from step_figures import Figures, load, Row, save
from step_workloads import BLOCKS, DEEP, LARGE, SHALLOW, Workload, WORKLOADS

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only


# A run has as many turns as fit in this time, and at least one.
RUN_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Variant:
    # The value of TORCH_PATCHES in its processes
    patches: str = "off"
    compiles: Literal["model", "blocks"] | None = None
    around_backward: Callable[[], Any] = contextlib.nullcontext


def stock() -> Any:
    return compiled_autograd._enable(torch.compile, dynamic=False)


def series(dynamic: bool | None = None) -> Any:
    return torch.compiler.compiled_autograd(dynamic=dynamic)


# It is measured only where lengths vary.
DYNAMIC = "Series, dynamic=True"

VARIANTS = {
    "torch.compile": Variant(compiles="model"),
    "Each block": Variant(compiles="blocks"),
    "Stock": Variant(around_backward=stock),
    "Series": Variant("on", around_backward=series),
    DYNAMIC: Variant("on", around_backward=functools.partial(series, dynamic=True)),
    "Series, blocks too": Variant("on", "blocks", series),
    "Series, forward too": Variant("on", "model", series),
}


class Trainer:
    """Two of one workload have the same weights, batches and seeds."""

    def __init__(self, workload: Workload, variant: Variant, device: str) -> None:
        torch.manual_seed(0)
        self.variant, self.device = variant, torch.device(device)
        self.micro_batches = workload.micro_batches
        self.model = self.forward = workload.make().to(device).train()
        batches = [workload.batch(self.model, n) for n in workload.lengths]
        self.batches = tree_map_only(torch.Tensor, lambda t: t.to(device), batches)
        if variant.compiles == "model":
            self.forward = torch.compile(self.model)
        elif variant.compiles == "blocks":
            for module in self.model.modules():
                if isinstance(module, BLOCKS):
                    module.compile()

    def step(self, index: int) -> tuple[float, float]:
        """Gives the seconds of the whole step, and of its backwards."""
        batch = self.batches[index % len(self.batches)]
        self.model.zero_grad()
        torch.manual_seed(index)
        start, backward = clock(self.device), 0.0
        for _ in range(self.micro_batches):
            loss = self.forward(**batch)["loss"]
            middle = clock(self.device)
            with self.variant.around_backward():
                loss.backward()
            backward += clock(self.device) - middle
        return clock(self.device) - start, backward

    def peak_bytes(self) -> int:
        self.model.zero_grad()
        return peak_bytes(lambda: self.step(0), self.device)


def run(trainer: Trainer, eager: Trainer, index: int) -> tuple[float, float]:
    """Gives the times of a step and of its backward, over eager's."""
    steps, backwards = [], []
    end = clock(eager.device) + RUN_SECONDS
    while not steps or clock(eager.device) < end:
        theirs, ours = eager.step(index), trainer.step(index)
        steps.append(ours[0] / theirs[0])
        backwards.append(ours[1] / theirs[1])
    return statistics.median(steps), statistics.median(backwards)


def train(
    workload_name: str, variant_name: str, args: argparse.Namespace, cold: Row | None
) -> Row:
    """Given the row of the cold process, it only adds the warm wait."""
    workload, variant = WORKLOADS[workload_name], VARIANTS[variant_name]
    if variant.compiles:
        # transformers sets a context variable inside each checkpoint. Without this, which
        # Dynamo's message suggests, no checkpointed block is compiled.
        settings: Any = torch._dynamo.config
        settings.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    trainer, eager = (Trainer(workload, v, args.device) for v in (variant, Variant()))
    last = len(workload.lengths) - 1
    eager.step(last)
    counters.clear()
    start = wait_clock(eager.device)
    for index in range(last + 1):
        with time_limit(args.compile_limit):
            trainer.step(index)
    wait = wait_clock(eager.device) - start

    # A compiled forward draws other random numbers.
    comparable = not (workload.has_dropout and variant.compiles)
    right = same_gradients(trainer.model, eager.model) if comparable else None
    if cold is not None:
        return dataclasses.replace(cold, warm=wait, right=cold.right and right)

    runs = []
    for index in range(RUNS):
        runs.append(run(trainer, eager, index))
        right = right and same_gradients(trainer.model, eager.model)
    step, backward = map(statistics.median, zip(*runs))
    graphs = counters["stats"]["unique_graphs"]
    problem = (
        "falls back to eager" if counters["compiled_autograd"]["fallbacks"] else ""
    )
    memory = trainer.peak_bytes() / eager.peak_bytes()
    return Row(problem, wait, None, step, backward, graphs, right, memory)


def after_fork() -> None:
    """Makes torch's thread pool again, or autograd's threads race to do so, and abort."""
    torch.set_num_threads(1)


def measure(workload: str, variant: str, args: argparse.Namespace) -> Row:
    """Runs in a worker, which has not trained, and so can be forked to start quickly."""
    # A GPU's driver does not survive a fork.
    forks = args.device == "cpu"
    context = multiprocessing.get_context("fork" if forks else "spawn")
    start = after_fork if forks else functools.partial(start_process, args.device)

    def in_new_process(cold: Row | None) -> Row:
        try:
            with ProcessPoolExecutor(1, context, start) as pool:
                return pool.submit(train, workload, variant, args, cold).result()
        except OutOfTime:
            problem = f"no compile in {args.compile_limit} s"
        except Exception as e:
            traceback.print_exc()
            problem = f"raises {type(e).__name__}"
        return dataclasses.replace(cold or Row(), problem=problem)

    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
        row = in_new_process(None)
        return row if row.cold is None else in_new_process(row)


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def cell(value: float | None, decimals: int) -> str:
    return f"{'' if value is None else f'{value:.{decimals}f}':>10}"


def line(row: Row) -> str:
    if row.cold is None:
        return f"  {row.problem}"
    gradients = {True: "equal", False: "WRONG", None: "other dropout"}[row.right]
    cells = [
        cell(row.step, 2),
        cell(row.backward, 2),
        cell(row.memory, 2),
        cell(row.cold, 1),
        cell(row.warm, 1),
        cell(ratio(row.warm, row.cold), 2),
        cell(row.graphs, 0),
    ]
    return f"{''.join(cells)}  {gradients}  {row.problem}".rstrip()


def print_heading(title: str, *columns: str, end: str = "") -> None:
    print(f"\n{title:24}{''.join(f'{column:>10}' for column in columns)}{end}")


def print_depth_ratios(figures: Figures) -> None:
    deep = [workload for workload in figures if workload.startswith(DEEP)]
    if not deep or SHALLOW not in figures:
        return
    print(f"\nThe wait over that of {SHALLOW}, which has no checkpoints")
    print_heading("", "Cold", "Warm")
    for workload in deep:
        print(workload)
        for variant, row in figures[workload].items():
            base = figures[SHALLOW].get(variant, Row())
            cold, warm = ratio(row.cold, base.cold), ratio(row.warm, base.warm)
            text = f"{cell(cold, 2)}{cell(warm, 2)}  {row.problem or base.problem}"
            print(f"  {variant:22}{text}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--json", type=Path, help="where to save the figures, for training_chart.py"
    )
    parser.add_argument(
        "--update",
        action="store_true",
        help="keep those rows of the --json file that this run does not measure",
    )
    args = parse_args(parser, WORKLOADS, VARIANTS, compile_limit=150, for_gpus=[LARGE])
    if args.update and not (args.json and args.json.exists()):
        parser.error("--update needs --json with a file that exists")
    figures: Figures = load(args.json) if args.update else {}

    if args.device == "cpu":
        # A pool of compile workers would neither be counted nor survive a fork.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with contextlib.ExitStack() as stack:
        states = {VARIANTS[variant].patches for variant in args.variants}
        workers = {state: stack.enter_context(worker(state)) for state in states}
        columns = "Step", "Backward", "Memory", "Cold, s", "Warm, s", "Warm/cold"
        print_heading("Over eager", *columns, "Graphs", end="  Gradients")
        for workload in args.workloads:
            print(workload, flush=True)
            for variant in args.variants:
                if variant == DYNAMIC and len(WORKLOADS[workload].lengths) == 1:
                    continue
                pool = workers[VARIANTS[variant].patches]
                row = pool.submit(measure, workload, variant, args).result()
                print(f"  {variant:22}{line(row)}", flush=True)
                figures.setdefault(workload, {})[variant] = row
                if args.json:
                    save(figures, args.json)
    print_depth_ratios(figures)


if __name__ == "__main__":
    main()
