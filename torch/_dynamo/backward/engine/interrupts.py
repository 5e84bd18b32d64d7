"""
Keeps the exception of a signal handler apart from the errors of the compiler.

A handler can raise at any line of a capture or a compile. There its exception would be
wrapped, suppressed, or taken for a reason to fall back. So for that time each handler is
called through a wrapper that catches the exception, which then travels to backward() as
an Interrupted.
"""

import contextlib
import importlib
import signal
import threading
import traceback
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any


class Interrupted(BaseException):
    """Not an Exception, so that it passes through the compiler as Ctrl-C does."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Wrapper:
    def __init__(self, handler: Callable[..., Any], at_once: bool) -> None:
        self.handler, self._at_once = handler, at_once

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except Exception as e:
            _errors.append(e)
            # A module that is left half imported would break the next compile.
            if self._at_once and not _is_importing(frame):
                check()


# Python runs signal handlers on the main thread alone, so only that one changes these.
_wrappers: dict[int, _Wrapper] = {}
_errors: list[Exception] = []


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_importing(frame: FrameType | None) -> bool:
    stack = traceback.walk_stack(frame) if frame else ()
    return any(f.f_globals is vars(importlib._bootstrap) for f, _ in stack)  # type: ignore[attr-defined]


def hold(at_once: bool = False) -> bool:
    """
    Makes an exception wait for check() or release(), unless `at_once` is set. Returns
    whether this call wrapped any handler.
    """
    if _wrappers or not _is_main_thread():
        return False
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            _wrappers[number] = _Wrapper(handler, at_once)
            signal.signal(number, _wrappers[number])
    return bool(_wrappers)


def check() -> None:
    if _errors and _is_main_thread():
        raise Interrupted(_errors[0])


def release() -> None:
    if not _wrappers or not _is_main_thread():
        return
    for number, wrapper in _wrappers.items():
        if signal.getsignal(number) is wrapper:  # a handler may have replaced itself
            signal.signal(number, wrapper.handler)
    _wrappers.clear()
    try:
        check()
    finally:
        _errors.clear()


@contextlib.contextmanager
def passed_through() -> Generator[None]:
    """Ends the block as soon as a handler raises."""
    is_outermost = hold(at_once=True)
    try:
        yield
    finally:
        if is_outermost:
            release()
