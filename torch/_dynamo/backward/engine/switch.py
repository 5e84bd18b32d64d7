"""
Turns the C++ engine's compiled autograd on for one backward at a time.

Note [The switch of compiled autograd]
The C++ engine has one switch for the whole process, set_autograd_compiler(), which each
backward reads as it starts. So the switch is normally off. A backward whose scope asks
for compiled autograd turns it on just before calling the engine, and turns it off as
soon as the engine calls back into Python. A backward that starts after that, in a hook
or on another thread, runs eagerly.

Note [Compiled autograd and threads]
The engine reads the switch without the GIL, so a backward on another thread could read it
in the short time that it is on. These steps prevent that:

1. Every backward adds its thread to `threads_in_backward`, and then waits for `lock` if
   that is held.
2. A backward that wants to be compiled takes the lock, and then looks for other threads
   in that dict. A thread that it does not see will wait in step 1, so if it sees none,
   it can turn the switch on. If it sees one, it runs eagerly. It must not wait, since
   the other thread may be waiting for it in a collective.
3. turn_off() releases the lock, so no user code runs under it.
"""

import sys
import traceback
from collections.abc import Callable
from threading import get_ident, RLock
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward


_C = torch._C._dynamo.compiled_autograd
run_in_cpp = torch._C._ImperativeEngine.run_backward

lock = RLock()
threads_in_backward: dict[int, int] = {}
# The backwards that started before the first scope, and so skipped step 1.
_older: set[tuple[int, FrameType]] = set()


def turn_on(begin_capture: Callable[[], Any], dynamic: bool) -> None:
    _C.set_autograd_compiler(begin_capture, dynamic)


def turn_off() -> None:
    if lock._is_owned():  # type: ignore[attr-defined]
        _C.set_autograd_compiler(None, False)
        lock.release()


def run_eagerly(engine: Any, *args: Any, **kwargs: Any) -> Any:
    with lock:
        pass
    return run_in_cpp(engine, *args, **kwargs)


def reset() -> None:
    _C.set_autograd_compiler(None, False)
    _C.set_verbose_logger(None)
    _C.clear_cache()


def threads() -> list[int]:
    """Returns the thread of each backward that is in progress."""
    if _older:
        _older.intersection_update(_frames_in_backward())
    return [*threads_in_backward.values(), *(thread for thread, _ in _older)]


def note_older_backwards() -> None:
    _older.update(_frames_in_backward())


def _frames_in_backward() -> list[tuple[int, FrameType]]:
    return [
        (thread, frame)
        for thread, top in sys._current_frames().items()
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code is _engine_run_backward.__code__
    ]


def forget_other_threads(is_compiling: bool) -> None:
    """The child of a fork has only the thread that forked."""
    for call, thread in list(threads_in_backward.items()):
        if thread != get_ident():
            del threads_in_backward[call]
    if not is_compiling:
        _C.set_autograd_compiler(None, False)
        lock._at_fork_reinit()  # type: ignore[attr-defined]
