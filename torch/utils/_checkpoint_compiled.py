"""
Makes a checkpoint's recomputation run the compiled graphs that its forward ran.

Note [Recomputing compiled code]
A checkpoint matches the tensors that the recomputation saves with those of the forward
by their order. Two graphs of one function, such as a static and a dynamic one, save
different tensors, so the backward of one cannot use those of the other. Dynamo runs the
first entry of its cache whose guards pass, and that is the forward's entry as long as

- the order of the cache stays as it was. So while a checkpoint may still recompute
  compiled code, a hit does not move an entry to the front, and new entries go last;
- its guards still pass. So the global settings that they check are put back.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch


# What Dynamo guards on and a checkpoint does not restore anyway. The number of threads
# can differ merely because the recomputation runs on one of the engine's threads.
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], object]], ...] = (
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (
        lambda: torch.backends.cuda.matmul.fp32_precision,
        lambda value: setattr(torch.backends.cuda.matmul, "fp32_precision", value),
    ),
)


class _FixedCacheOrder:
    """Dynamo's caches keep their order for as long as an instance is alive."""

    def __init__(self) -> None:
        set_lru_cache = torch._C._dynamo.eval_frame._set_lru_cache
        weakref.finalize(self, set_lru_cache, set_lru_cache(False))


_lock = threading.Lock()
_fixed_order: weakref.ref[_FixedCacheOrder] | None = None


class _CompiledRecompute:
    """The recompute_fn of a checkpoint whose forward ran compiled code."""

    def __init__(self, recompute_fn: Callable[..., None]) -> None:
        global _fixed_order
        self.recompute_fn = recompute_fn
        self.settings = [get() for get, _ in _SETTINGS]
        with _lock:
            self.order = (_fixed_order and _fixed_order()) or _FixedCacheOrder()
            _fixed_order = weakref.ref(self.order)

    def __call__(self, *args: Any) -> None:
        with contextlib.ExitStack() as stack:
            for (get, put), value in zip(_SETTINGS, self.settings):
                if (current := get()) != value:
                    put(value)
                    stack.callback(put, current)
            self.recompute_fn(*args)


def note_compiled_forward() -> None:
    """Tells the checkpoint, if there is one, that is about to get the saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    frame = hooks and getattr(hooks[0], "_checkpoint_frame", None)
    if frame and not isinstance(frame.recompute_fn, _CompiledRecompute):
        frame.recompute_fn = _CompiledRecompute(frame.recompute_fn)
