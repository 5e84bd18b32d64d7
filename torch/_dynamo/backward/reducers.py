"""
Finds the DDP reducers that wait for the gradients of a compiled backward.

See Note [DDP under compiled autograd]. The key of the engine's cache does not say which
leaves belong to DDP, so each backward looks for them in the real autograd graph.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.parallel.distributed import _live_reducers


class Waiting(dict[int, list[tuple[Any, int]]]):
    """Maps id(parameter) to a (reducer, index) for each reducer that waits for it."""

    # How many parameters each reducer is still waiting for.
    counts: Counter[Any]


def any_exist() -> bool:
    return bool(_live_reducers)


def any_has_mixed_precision() -> bool:
    return any(reducer.has_mixed_precision for reducer in _live_reducers)


def waiting_for(nodes: Iterable[Any]) -> Waiting:
    waiting = Waiting()
    reducers = list(_live_reducers)
    for node in nodes:
        if type(node) is torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
            leaf = node.variable
            for reducer in reducers:
                if (index := reducer.index_of(leaf)) is not None:
                    waiting.setdefault(id(leaf), []).append((reducer, index))
    waiting.counts = Counter(r for calls in waiting.values() for r, _ in calls)
    return waiting


def check_no_default_reducer(waiting: Waiting) -> None:
    """Raises the error that the engine raises for use_python_reducer=False."""
    if not all(reducer.is_stand_in for reducer in waiting.counts):
        raise RuntimeError(
            "Compiled autograd is not compatible with C++ DDP Reducer, please use "
            'torch._dynamo.config.optimize_ddp="python_reducer". Or turn it on with '
            "torch.compiler.compiled_autograd(), which supports both."
        )


def bucket_ends(waiting: Waiting, leaves: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The positions of the leaves that may complete a bucket."""
    positions: dict[Any, dict[int, int]] = defaultdict(dict)
    for position, leaf in enumerate(leaves):
        for reducer, index in waiting.get(id(leaf), ()):
            positions[reducer][index] = position
    ends = {
        of[index]
        for reducer, of in positions.items()
        for index in reducer.bucket_ends(list(of))
    }
    return tuple(sorted(ends))
