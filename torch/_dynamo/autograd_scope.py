"""
Decides which backward passes compiled autograd runs, and with which compiler.

Note [Compiled autograd scopes]
The C++ engine chooses between eager and compiled autograd by one switch for the whole
process, which each backward reads as it starts, without the GIL. To let every thread
and task choose for itself, entering a scope only sets a context variable, and the
switch stays off except while one compiled backward is starting:

1. Every backward adds its thread to `_threads_in_backward`, and then waits for
   `_switch_lock` if that is held.
2. A backward that wants to be compiled takes the lock, and then looks for other
   threads in that list. One that it does not see there will wait in step 1, so if it
   sees none, it can turn the switch on. If it sees one, it runs eagerly. It must not
   wait, as the other may be waiting for it in a collective.
3. As soon as the engine calls back into Python, the switch has been read, so it goes
   off and the lock is released. No user code runs under the lock, and a backward
   that is started from now on, by this one or by another thread, is eager.

The engine gets the Python method that does this with the first scope. Until then, a
backward only lists its thread.

This is apart from compiled_autograd.py because Dynamo inlines that module.
"""

import os
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from threading import get_ident
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd.variable import _ExecutionEngine, _threads_in_backward

from . import config


_C = torch._C._dynamo.compiled_autograd
_run_in_cpp = torch._C._ImperativeEngine.run_backward

CompilerFn = Callable[[torch.fx.GraphModule], Callable[..., Any]]

_patch_config = {
    value: config._make_closure_patcher(compiled_autograd=value)  # type: ignore[attr-defined]
    for value in (False, True)
}


class Scope:
    """One entry into a context that turns compiled autograd on or off."""

    def __init__(
        self,
        compiler_fn: CompilerFn | None,
        dynamic: bool = False,
        *,
        process_wide: bool = False,
        owner: object = None,
    ) -> None:
        # None turns compiled autograd off.
        self.compiler_fn = compiler_fn
        self.dynamic = dynamic
        # Also covers threads that are in no scope, ignores the config, and ends on
        # reset(). This is the meaning of compiled_autograd._enable().
        self.process_wide = process_wide
        # The context manager of the user's that this is an entry into, if any.
        self.owner = owner
        self.parent: Scope | None = None
        # Whether config.compiled_autograd is true only because a scope has set it.
        self.lends_config = False
        self._revert_config: Callable[[], None] | None = None

    def __enter__(self) -> None:
        self.parent = _innermost.get()
        enabled = self.compiler_fn is not None
        lent = self.parent is not None and self.parent.lends_config
        if enabled:
            _prepare()
        if self.process_wide:
            self.lends_config = lent
            _process_wide.append(self)
        elif enabled or lent or self.owner is not None:
            self.lends_config = enabled and not config_set_by_user()
            self._revert_config = _patch_config[enabled]()
        _innermost.set(self)

    def __exit__(self, *exc_info: object) -> None:
        if self in _process_wide:
            _process_wide.remove(self)
        # A token would not do: fixtures and generators leave a scope from another
        # context than they entered it in.
        innermost = scope = _innermost.get()
        while scope is not None and scope is not self:
            scope = scope.parent
        if scope is None:
            return
        _innermost.set(self.parent)
        if self._revert_config is not None:
            self._revert_config()
        if innermost is not self:
            raise AssertionError(
                "Nested Compiled Autograd Contexts must return before their parent context"
            )


class Run:
    """The compiled backward in progress. The C++ engine allows only one."""

    __slots__ = ("caller_callback", "in_graph", "scope", "switched_on", "thread")

    def __init__(self, scope: Scope, thread: int) -> None:
        self.scope = scope
        self.thread: int | None = thread
        self.switched_on = False
        self.in_graph = False
        # Dynamo's frame callback at the place where backward() was called.
        self.caller_callback: Any = None

    def switch_off(self) -> None:
        if self.switched_on:
            self.switched_on = False
            _C.set_autograd_compiler(None, False)
            _switch_lock.release()


_innermost: ContextVar[Scope | None] = ContextVar("compiled_autograd", default=None)
_process_wide: list[Scope] = []
_switch_lock = threading.Lock()
_run: Run | None = None


def innermost() -> Scope | None:
    """The scope that the calling thread or task entered last."""
    return _innermost.get()


def own_run() -> Run | None:
    """The compiled backward that the calling thread is inside."""
    run = _run
    return run if run is not None and run.thread == get_ident() else None


def _governing() -> Scope | None:
    scope = _innermost.get()
    while scope is not None:
        if not scope.process_wide or scope in _process_wide:
            return scope
        scope = scope.parent
    return next(reversed(_process_wide.copy()), None)


def _requesting() -> Scope | None:
    """The scope that asks for the caller's next backward to be compiled."""
    scope = _governing()
    if scope is None or scope.compiler_fn is None:
        return None
    return scope if scope.process_wide or config.compiled_autograd else None


def _force_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def is_enabled() -> bool:
    return _requesting() is not None and not _force_eager() and own_run() is None


def is_enabled_force_eager() -> bool:
    return _requesting() is not None and _force_eager()


def is_disabled() -> bool:
    scope = _governing()
    return (scope is not None and scope.compiler_fn is None) or own_run() is not None


def in_graph() -> bool:
    run = own_run()
    return run is not None and run.in_graph


def config_set_by_user() -> bool:
    """Whether a function that is compiled now should turn compiled autograd on."""
    scope = _innermost.get()
    return config.compiled_autograd and not (scope is not None and scope.lends_config)


def take_over() -> Run:
    """Called as soon as the engine has handed a backward to Python."""
    run = own_run()
    if run is None:
        raise RuntimeError(
            "Compiled autograd was handed a backward that did not start in Python's "
            "autograd engine, such as one started from C++."
        )
    run.switch_off()
    return run


def reset() -> None:
    if own_run() is None:  # or it may hold the lock
        with _switch_lock:
            if _run is None or _run.thread is None:
                _process_wide.clear()
                _C.set_autograd_compiler(None, False)
                _C.set_verbose_logger(None)
                _C.clear_cache()
                return
    raise AssertionError("Cannot reset while in_compiled_autograd_region is True")


def _prepare() -> None:
    from . import compiled_autograd  # which imports this module

    # Until now, a backward has not had to ask.
    _ExecutionEngine.run_backward = _run_backward  # type: ignore[assignment]
    # The import stores state in the thread, so it must precede the backward. It is
    # deferred because of circular dependencies.
    if torch.cuda.is_available():
        from torch._inductor import cudagraph_trees  # noqa: F401
    if compiled_autograd.snapshot_verbose_logging_enabled():
        _C.set_verbose_logger(compiled_autograd.verbose_log)  # type: ignore[arg-type]


def _begin_capture() -> Any:
    run = take_over()
    instance = torch._dynamo.compiled_autograd.AutogradCompilerInstance
    return instance(run.scope.compiler_fn)  # type: ignore[arg-type]


def _run_backward(engine: Any, *args: Any, **kwargs: Any) -> Any:
    # Some libraries call the engine directly, so the thread may not be listed yet.
    thread = get_ident()
    _threads_in_backward.append(thread)
    try:
        return _route_backward(engine, thread, args, kwargs)
    finally:
        _threads_in_backward.remove(thread)


def _route_backward(engine: Any, thread: int, args: Any, kwargs: Any) -> Any:
    """See Note [Compiled autograd scopes]."""
    global _run
    if _run is not None and own_run() is not None:
        return _run_in_cpp(engine, *args, **kwargs)

    scope = _requesting()
    if scope is None or _force_eager():
        if _switch_lock.locked():
            with _switch_lock:
                pass
        return _run_in_cpp(engine, *args, **kwargs)

    run = Run(scope, thread)
    multithreading = torch._C._is_multithreading_enabled()
    # The caller may be a compiled function, but only the compiler is to trace.
    run.caller_callback = set_eval_frame(None)
    try:
        _switch_lock.acquire()
        run.switched_on = True
        threads = _threads_in_backward
        if _run is None and threads.count(thread) == len(threads):
            _run = run
            torch._C._set_multithreading_enabled(False)
            _C.set_autograd_compiler(_begin_capture, scope.dynamic)
            return _run_in_cpp(engine, *args, **kwargs)
    finally:
        run.switch_off()
        if _run is run:
            _run = None
        torch._C._set_multithreading_enabled(multithreading)
        set_eval_frame(run.caller_callback)

    warnings.warn(
        "Compiled autograd is running this backward eagerly, because another thread "
        "is in a backward (or was, when this process was forked).",
        stacklevel=2,
    )
    return _run_in_cpp(engine, *args, **kwargs)


def _forget_other_threads() -> None:
    """The child of a fork has only the thread that forked."""
    global _switch_lock
    thread = get_ident()
    _threads_in_backward[:] = [t for t in _threads_in_backward if t == thread]
    if own_run() is None:
        if _switch_lock.locked():
            _C.set_autograd_compiler(None, False)
            _switch_lock = threading.Lock()
        if _run is not None:
            # That backward may hold the engine's mutex for good, so it never ends.
            _run.thread = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
