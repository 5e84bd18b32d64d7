"""Where the time of a compiled backward goes, as shares of an eager backward's time.

Each layer between backward() and the kernels is timed, less the layers that it calls.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from training_speed import start_process, Trial
from training_workloads import WORKLOADS

import torch
from torch._dynamo.backward.engine import switch
from torch._dynamo.backward.runtime import untraced
from torch._dynamo.backward.runtime.compilers import CompiledGraph
from torch._dynamo.backward.runtime.executor import Executor
from torch._dynamo.compiled_autograd import AutogradCompilerInstance
from torch._dynamo.output_graph import OutputGraph
from torch._inductor.output_code import CompiledFxGraph


TURNS = 300
PARTS = {
    "backward": "backward(), outside the engine",
    "engine": "The engine's walk and cache key, in C++",
    "wrapper": "Compiled autograd's wrapper",
    "dynamo": "Dynamo: its entry, guards in C++, stores",
    "aot": "AOTAutograd's wrappers",
    "kernels": "Inductor's code: kernels, ops, allocations",
    "steps": "The executor",
    "checkpoints": "The checkpoints' own code, in eager",
}

_seconds: defaultdict[str, float] = defaultdict(float)
_callers = ["backward"]


def timed(part: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _callers.append(part)
        start = time.perf_counter()
        result = fn(*args, **kwargs)
        elapsed = time.perf_counter() - start
        _seconds[_callers.pop()] += elapsed
        _seconds[_callers[-1]] -= elapsed
        return result

    return wrapper


def add_timers() -> None:
    def after(owner: type, name: str, change: Callable[[Any, Any], Any]) -> None:
        method = getattr(owner, name)
        setattr(owner, name, lambda self, *a, **k: change(self, method(self, *a, **k)))

    def time_kernels(graph: Any, _: None) -> None:
        graph.current_callable = timed("kernels", graph.current_callable)

    for part, owner, name in [
        ("engine", switch, "run_in_cpp"),
        ("steps", Executor, "__call__"),
        ("checkpoints", untraced, "call"),
    ]:
        setattr(owner, name, timed(part, getattr(owner, name)))
    after(
        AutogradCompilerInstance,
        "end_capture",
        lambda _, pair: (timed("wrapper", pair[0]), pair[1]),
    )
    after(CompiledGraph, "_compile", lambda _, fn: timed("dynamo", fn))
    after(OutputGraph, "call_user_compiler", lambda _, fn: timed("aot", fn))
    after(CompiledFxGraph, "post_compile", time_kernels)


class WallTrial(Trial):
    def clock(self) -> float:
        return time.perf_counter()


def shares(workload: str) -> dict[str, float]:
    torch._dynamo.reset()
    eager, compiled = (
        WallTrial(workload, WORKLOADS[workload][1], variant, "cpu")
        for variant in (None, "Series")
    )
    turns = []
    for _ in range(TURNS):
        eager.step()
        whole = eager.step()
        compiled.step()
        _seconds.clear()
        elapsed = compiled.step()
        _seconds["backward"] += elapsed
        turns.append({part: _seconds[part] / whole for part in PARTS})
    return {part: statistics.median(turn[part] for turn in turns) for part in PARTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)
    )
    args = parser.parse_args()
    start_process()
    add_timers()
    for workload in args.workloads:
        found = shares(workload)
        print(f"\n{workload:46}{sum(found.values()):6.2f}")
        for part, label in PARTS.items():
            if found[part]:
                print(f"  {label:44}{found[part]:6.2f}", flush=True)


if __name__ == "__main__":
    main()
