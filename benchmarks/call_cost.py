"""What the series costs on each call, over stock torch.

A stock and a patched process take turns on one core, and each turn gives a ratio. A
process's memory layout alone moves it by a percent or two, so several pairs are run.
"""

import argparse
import contextlib
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint


# Yields the call to time. Each is set up once the ones above it have been timed.
Workload = Callable[[], Iterator[Callable[[], object]]]
WORKLOADS: dict[str, Workload] = {}


def workload(title: str) -> Callable[[Workload], None]:
    return lambda make: WORKLOADS.update({title: make})


def compiled(
    title: str, fn: Callable[[Tensor], Tensor], fullgraph: bool = False
) -> None:
    @workload(title)
    def _() -> Iterator[Callable[[], object]]:
        wrapper, x = (
            torch.compile(fn, backend="eager", fullgraph=fullgraph),
            torch.ones(4),
        )
        yield lambda: wrapper(x)


def tiny_backward() -> Callable[[], object]:
    weight = torch.ones(4, requires_grad=True)
    return lambda: (weight * 2).sum().backward()


@workload("Eager backward, compiled autograd never on")
def _() -> Iterator[Callable[[], object]]:
    yield tiny_backward()


@workload("Eager checkpoint, forward and backward")
def _() -> Iterator[Callable[[], object]]:
    block = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(8)))
    x = torch.ones(2, 2)
    yield lambda: checkpoint(block, x, use_reentrant=False).sum().backward()


@torch.library.custom_op("call_cost::double", mutates_args=())
def double(x: Tensor) -> Tensor:
    return x * 2


@torch.library.custom_op("call_cost::clear_", mutates_args=["x"])
def clear_(x: Tensor) -> None:
    x.zero_()


double.register_autograd(lambda ctx, grad: grad * 2)


def op_call(title: str, op: Callable[[Tensor], object], requires_grad: bool) -> None:
    @workload(title)
    def _() -> Iterator[Callable[[], object]]:
        x = torch.ones(4, requires_grad=requires_grad)
        yield lambda: op(x)


op_call("Eager custom op", double, False)
op_call("  on a tensor that requires grad", double, True)
op_call("  that mutates", clear_, False)


@workload("Compiled backward")
def _() -> Iterator[Callable[[], object]]:
    with compiled_autograd._enable(torch.compile(backend="aot_eager"), dynamic=False):
        yield tiny_backward()


def breaks(x: Tensor) -> Tensor:
    x = x + 1
    torch._dynamo.graph_break()
    return x + 2


def breaks_in_a_loop(x: Tensor) -> Tensor:
    for _ in range(2):
        x = x + 1
        if x[0]:
            x = x + 2
    return x


# Stock torch has only the nearest question, which needs no guard.
ask = getattr(torch.compiler, "is_fullgraph_compiling", torch.compiler.is_compiling)

compiled("Compiled function", lambda x: x + 1)
compiled("  with fullgraph=True", lambda x: x + 2, fullgraph=True)
compiled("  that asks is_fullgraph_compiling()", lambda x: x + (3 if ask() else 4))
compiled("  with a graph break", breaks)
compiled("  with a graph break in a loop", breaks_in_a_loop)


@workload("Compiled function that reads 100 inputs")
def _() -> Iterator[Callable[[], object]]:
    stack = torch.compile(lambda xs: torch.stack(xs), backend="aot_eager")
    inputs = [torch.ones(4) for _ in range(100)]
    yield lambda: stack(inputs)


def moving_slices(title: str, source: Callable[[Tensor], Tensor]) -> None:
    @workload(title)
    def _() -> Iterator[Callable[[], object]]:
        torch.compiler.reset()
        write = torch.compile(lambda slot, x: slot.add_(x), backend="aot_eager")
        buffer = torch.zeros(256, 4)
        pairs = itertools.cycle([(slot, source(buffer)) for slot in buffer[1:]])
        with torch._dynamo.config.patch(error_on_recompile=True):
            yield lambda: write(*next(pairs))


moving_slices("Compiled write to a cache, at 255 offsets", lambda _: torch.ones(4))
moving_slices("  from a slice of the same buffer", lambda buffer: buffer[0])


def optimizer_step(title: str, width: int) -> None:
    @workload(title)
    def _() -> Iterator[Callable[[], object]]:
        torch.compiler.reset()
        weights = [torch.zeros(width, width, requires_grad=True) for _ in range(500)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        # No optimizer does less for each tensor than plain SGD.
        yield torch.compile(torch.optim.SGD(weights, foreach=True).step)


optimizer_step("Compiled SGD step, 500 weights of 256 by 256", 256)
optimizer_step("  of 128 by 128", 128)
optimizer_step("  of 16 by 16", 16)

ROUNDS = 60


def serve(titles: list[str]) -> None:
    """Times a batch of calls for each line of input."""
    torch.set_num_threads(1)
    if sys.platform == "linux":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for title in titles:
        with contextlib.contextmanager(WORKLOADS[title])() as call:  # type: ignore[arg-type]
            timer = timeit.Timer(call, timer=time.process_time)
            timer.timeit(20)
            number = max(1, int(0.005 / (timer.timeit(20) / 20)))
            for _ in range(ROUNDS):
                sys.stdin.readline()
                print(timer.timeit(number) / number, flush=True)


def measure(titles: list[str]) -> list[tuple[float, float]]:
    """The stock time and the ratio of each workload, from one pair of processes."""
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--serve", *titles],
                    env={**os.environ, "TORCH_PATCHES": state},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                )
            )
            for state in ("off", "on")
        ]
        times = []
        for _ in titles:
            turns = [list(map(sample, workers)) for _ in range(ROUNDS)]
            seconds = statistics.median(stock for stock, _ in turns)
            times.append((seconds, statistics.median(b / a for a, b in turns)))
        return times


def sample(worker: "subprocess.Popen[bytes]") -> float:
    assert worker.stdin and worker.stdout
    worker.stdin.write(b"\n")
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    parser.add_argument("--serve", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    titles = [title for title in WORKLOADS if re.search(args.only, title)]
    if not titles:
        parser.error(f"no row matches {args.only!r}")
    runs = [measure(titles) for _ in range(args.pairs)]
    print(f"\n{'Per call':46}{'Stock, µs':>10}{'Patched over stock':>20}{'Range':>14}")
    for title, pairs in zip(titles, zip(*runs)):
        micros = statistics.median(stock for stock, _ in pairs) * 1e6
        ratios = [ratio for _, ratio in pairs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{title:46}{micros:10.1f}{statistics.median(ratios):20.3f}{spread:>14}")


if __name__ == "__main__":
    main()
