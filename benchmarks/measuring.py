"""What training_speed.py and step_speed.py have in common."""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Generator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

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


def start_process(device: str = "cpu") -> None:
    """Pays for the imports, for Inductor's look at the machine, and for Triton's start."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.compile(torch.cos)(torch.ones(64, device=device))


@contextlib.contextmanager
def worker(patches: str, device: str = "cpu") -> Generator[ProcessPoolExecutor]:
    """A started process with this value of TORCH_PATCHES, and a cache of its own."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_PATCHES"] = patches
        os.environ["KINETO_LOG_LEVEL"] = "6"  # silent
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(start_process, device).result()
            yield pool


def clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def wait_clock(device: torch.device) -> float:
    """
    On the CPU, it counts the C++ compiler's time too. Triton compiles in processes that
    stay alive, whose time only the wall clock shows.
    """
    return sum(os.times()[:4]) if device.type == "cpu" else clock(device)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most that `step` has allocated at one time."""
    profile: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with profile:
        step()
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]"
        and event.device_type().name.lower() == device.type
    )
    return max(itertools.accumulate(size for _, size in changes))


def same_gradients(model: nn.Module, eager: nn.Module) -> bool:
    is_bf16 = any(p.dtype is torch.bfloat16 for p in eager.parameters())
    tolerance = 5e-2 if is_bf16 else 1e-3
    return all(
        a.grad is b.grad
        if a.grad is None or b.grad is None
        else torch.dist(a.grad, b.grad) <= tolerance * b.grad.norm()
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
    for_gpus: Collection[str] = (),
) -> argparse.Namespace:
    """Adds the options that both scripts take. The CPU skips `for_gpus` by default."""
    parser.add_argument("--device", default="cpu")
    for flag, names in ("--workloads", workloads), ("--variants", variants):
        parser.add_argument(
            flag,
            nargs="+",
            choices=names,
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
    skipped = for_gpus if args.device == "cpu" else ()
    args.workloads = args.workloads or [w for w in workloads if w not in skipped]
    args.workloads = args.workloads[args.part]
    args.variants = args.variants or list(variants)
    if args.device != "cpu" and not torch.get_device_module(args.device).is_available():
        parser.error(f"torch sees no {args.device} device")
    return args
