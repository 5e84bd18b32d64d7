"""Calls DDP's reducer for each gradient of a compiled backward. See reducers.py."""

from typing import Any

import torch
from torch.autograd.variable import _compiled_final_callbacks

from . import dispatch, untraced
from .dispatch import Run
from .graph_task import call_in_task


def tell_reducers(leaf: torch.Tensor) -> None:
    if (run := dispatch.own_run()) is not None:
        tell(run, id(leaf))


def tell(run: Run, key: int) -> None:
    """Marks the parameter with id `key` as ready. This may run a communication hook."""
    for reducer, index in run.waiting.pop(key, ()):
        run.waiting.counts[reducer] -= 1
        if run.has_task or run.waiting.counts[reducer]:
            untraced.call(reducer._autograd_hook, index)
            continue
        # After its last gradient, the reducer queues a final callback that waits for
        # its buckets. There is no eager GraphTask around this backward to run it, so
        # create one for this call. The callback then runs now, and not at the end.
        callbacks = _compiled_final_callbacks[torch._C._current_graph_task_id()]
        call_in_task(run, _tell_last, reducer, index, callbacks)


def _tell_last(reducer: Any, index: int, callbacks: list[Any]) -> None:
    """
    Calls the reducer for its last gradient. Callbacks that a communication hook queues
    from Python go to `callbacks`, and still run at the end of the backward.
    """
    task = torch._C._current_graph_task_id()
    try:
        _compiled_final_callbacks[task] = callbacks
        untraced.call(reducer._autograd_hook, index)
    finally:
        _compiled_final_callbacks.pop(task, None)
