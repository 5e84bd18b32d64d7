"""What training_speed.py and step_speed.py have in common."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Collection, Generator
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn


RUNS = 5


class OutOfTime(BaseException):
    """No Exception, which Dynamo might take for a reason to run a frame eagerly."""


@contextlib.contextmanager
def time_limit(seconds: int) -> Generator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def start_process() -> None:
    """Pays for the imports and for Inductor's look at the machine."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.compile(torch.cos)(torch.ones(64))


@contextlib.contextmanager
def worker(patches: str) -> Generator[ProcessPoolExecutor]:
    """A started process with this value of TORCH_PATCHES, and a cache of its own."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_PATCHES"] = patches
        os.environ["KINETO_LOG_LEVEL"] = "6"  # silent
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(start_process).result()
            yield pool


def clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def cpu_seconds() -> float:
    """Those of the C++ compiler too."""
    return sum(os.times()[:4])


def same_gradients(model: nn.Module, eager: nn.Module) -> bool:
    return all(
        a.grad is b.grad
        if a.grad is None or b.grad is None
        else torch.dist(a.grad, b.grad) <= 1e-3 * b.grad.norm()
        for a, b in zip(model.parameters(), eager.parameters())
    )


def _part(text: str) -> slice:
    number, shares = map(int, text.split("/"))
    if not 1 <= number <= shares:
        raise argparse.ArgumentTypeError(f"{text} is not a part, such as 2/3")
    return slice(number - 1, None, shares)


def parse_args(
    parser: argparse.ArgumentParser,
    workloads: Collection[str],
    variants: Collection[str],
    compile_limit: int,
) -> argparse.Namespace:
    """Adds the options that both scripts take."""
    parser.add_argument("--device", default="cpu")
    for flag, names in ("--workloads", workloads), ("--variants", variants):
        parser.add_argument(
            flag,
            nargs="+",
            choices=names,
            default=list(names),
            metavar="NAME",
            help=f"any of {', '.join(map(repr, names))}",
        )
    parser.add_argument(
        "--compile-limit",
        type=int,
        default=compile_limit,
        help="seconds for each first step; 0 for no limit (default: %(default)s)",
    )
    parser.add_argument(
        "--part",
        type=_part,
        default="1/1",
        metavar="K/N",
        help="run the Kth of N shares of the workloads",
    )
    args = parser.parse_args()
    args.workloads = args.workloads[args.part]
    if args.device != "cpu" and not torch.get_device_module(args.device).is_available():
        parser.error(f"torch sees no {args.device} device")
    return args
