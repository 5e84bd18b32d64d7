"""
Starts a backward in the C++ engine, either eagerly or with compiled autograd.

Note [Compiled autograd scopes]
A scope is one entry into a context that turns compiled autograd on or off. It is kept in
a context variable, so that each thread and asyncio task has its own. But the C++ engine
has one switch for the whole process, set_autograd_compiler(), which each backward reads
as it starts. So the switch is normally off. A backward whose scope asks for compiled
autograd turns it on just before calling the engine, and take_over() turns it off as soon
as the engine calls back into Python. A backward that starts after that, in a hook or on
another thread, runs eagerly.

A KeyboardInterrupt can be raised after any call, even in a `finally` block. So
Run.close() is idempotent, and is called twice.

Note [Compiled autograd and threads]
The engine reads the switch without the GIL, so a backward on another thread could read it
in the short time that it is on. These steps prevent that:

1. Every backward adds its thread to `_threads_in_backward`, and then waits for
   `_switch_lock` if that is held.
2. A backward that wants to be compiled takes the lock, and then looks for other threads
   in that dict. A thread that it does not see will wait in step 1, so if it sees none,
   it can turn the switch on. If it sees one, it runs eagerly. It must not wait, since
   the other thread may be waiting for it in a collective.
3. take_over() releases the lock as it turns the switch off, so no user code runs under
   the lock.

This is separate from compiled_autograd.py because Dynamo inlines that module.
"""

import functools
import itertools
import os
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd import _stream_log
from torch.autograd.variable import (
    _process_wide_scopes,
    _switch_lock,
    _threads_in_backward,
)

from . import fallback, history, reducers, walk
from .scope import governing, requesting, Scope


_C = torch._C._dynamo.compiled_autograd
run_in_cpp = torch._C._ImperativeEngine.run_backward

_PARAMETERS = (
    "tensors",
    "grad_tensors",
    "keep_graph",
    "create_graph",
    "inputs",
    "allow_unreachable",
    "accumulate_grad",
)
_NOT_RUN = object()
_ids = itertools.count()


class Run:
    """A compiled backward in progress. Only one thread at a time can have one."""

    # Whether the captured graph is running, as opposed to user code that it has called.
    in_graph = False
    # The autograd.Function whose backward is running untraced.
    function: type | None = None
    # How Dynamo is to treat the graph that is being called.
    request: Any = None
    # Work that has to wait until the C++ engine has returned.
    after_engine: Callable[[], None] | None = None
    # Runs a backward that is started inside this one, which is otherwise eager.
    run_nested: Callable[["Run", Any, Any], Any] | None = None
    # Whether an error would leave the autograd graph for an eager backward to run.
    intact = True
    # See Note [A graph task for a compiled backward]
    has_task = False
    # Whether it was started on one of the engine's device threads.
    is_on_worker = False
    # The name of the autograd node that is being captured.
    capturing = ""
    # If it is being captured, the earlier captures of its graph.
    record: history.Record | None = None

    def __init__(self, scope: Scope, engine: Any, args: Any, kwargs: Any) -> None:
        self.scope, self.engine, self._args, self._kwargs = scope, engine, args, kwargs
        self.thread: int | None = get_ident()
        self.outer = own_run()
        # Identifies the outermost backward. A nested one shares its id.
        self.id: int = next(_ids) if self.outer is None else self.outer.id
        # Why it is not compiled in full. See Note [Fallback in a compiled backward].
        self.causes: list[str] = [] if self.outer is None else self.outer.causes
        # The parameters whose gradients DDP's reducer is still waiting for.
        self.waiting = reducers.Waiting()
        self._multithreading = torch._C._is_multithreading_enabled()
        # Dynamo's frame callback at the place where backward() was called.
        self.caller_callback: Any = (
            torch._C._dynamo.eval_frame.get_eval_frame_callback()
        )

    def argument(self, name: str) -> Any:
        """An argument of the engine's run_backward()."""
        position = _PARAMETERS.index(name)
        given = self._args
        return given[position] if position < len(given) else self._kwargs.get(name)

    @functools.cached_property
    def nodes(self) -> list[Any]:
        return walk.reachable(self.argument("tensors"))

    @property
    def may_fall_back(self) -> bool:
        if self.scope.fallback is None:
            return self.outer is not None
        return self.scope.fallback

    def execute(self) -> Any:
        try:
            result = self._run_compiled()
        except Exception as e:
            is_ours = isinstance(e, fallback.NotCompiled)
            if not self.intact or not (
                self.may_fall_back or (is_ours and self.scope.fallback is None)
            ):
                raise
            place = f"in {self.capturing}, " if self.capturing else ""
            self.causes.append(place + fallback.describe(e))
            if self.record is not None:
                self.record.fallback_cause = self.causes[-1]
            result = _NOT_RUN
        if result is _NOT_RUN:
            # On this thread, so that its hooks see the scope, whatever their device.
            with torch.autograd.set_multithreading_enabled(False):
                result = _run_eagerly(self.engine, self._args, self._kwargs)
        if self.causes and self.outer is None:
            fallback.report(self.causes)
        return result

    def _run_compiled(self) -> Any:
        global _run
        try:
            try:
                # The caller may be a compiled function, but only the compiler is to trace.
                set_eval_frame(None)
                self._check()
                _switch_lock.acquire()
                if not self._is_alone() or _run is not self.outer:
                    raise fallback.NotCompiled(
                        "another thread is in a backward (or was, when this process was forked)"
                    )
                _run = self
                torch._C._set_multithreading_enabled(False)
                _C.set_autograd_compiler(_begin_capture, self.scope.dynamic)
                result = run_in_cpp(self.engine, *self._args, **self._kwargs)
                if self.after_engine is not None:
                    self.after_engine()
                return result
            finally:
                self.close()
        finally:
            self.close()

    def _is_alone(self) -> bool:
        """Whether no other thread can be about to read the switch."""
        threads = list(_threads_in_backward.values())
        own = threads.count(self.thread)  # type: ignore[arg-type]
        # The engine runs a device's nodes on a thread of its own. If this is started from
        # there, the backward that they belong to is listed too, and is long under way.
        self.is_on_worker = (
            own == 1 and torch._C._current_graph_task_id() != -1
            if self.outer is None
            else self.outer.is_on_worker
        )
        return len(threads) - own <= self.is_on_worker

    def _check(self) -> None:
        first = _stream_log.first_on_current_streams()
        if first and any(node._sequence_nr() < first for node in self.nodes):
            raise fallback.NotCompiled("its forward may have run on another stream")
        if reducers.any_exist() and reducers.any_has_mixed_precision():
            # It calls the reducer from Python hooks, and orders streams in callbacks.
            raise fallback.NotCompiled("a DDP with mixed_precision is in use")
        if self.scope.fallback is not None:
            grads = self.argument("grad_tensors")
            fallback.check_modes(self.argument("create_graph"), grads)
            if history.wants_early_check():
                history.check_early(self.nodes, self.id)
        elif reducers.any_exist() and self.outer is None:
            waiting = reducers.waiting_for(self.nodes)
            reducers.check_no_default_reducer(waiting)
            if waiting and self.argument("create_graph"):
                raise fallback.NotCompiled("it has create_graph=True and DDP")

    def find_reducers(self) -> None:
        if reducers.any_exist() and self.argument("accumulate_grad"):
            nodes: Any = self.nodes
            if self.argument("inputs"):
                nodes = filter(torch._C._will_engine_execute_node, nodes)  # type: ignore[attr-defined]
            self.waiting = reducers.waiting_for(nodes)

    def close(self) -> None:
        global _run
        _switch_off()
        if _run is self:
            _run = self.outer
        self.after_engine = None
        torch._C._set_multithreading_enabled(self._multithreading)
        set_eval_frame(self.caller_callback)


_run: Run | None = None


def run_backward(engine: Any, args: Any, kwargs: Any) -> Any:
    """Runs a backward that starts inside a scope, compiled or eagerly."""
    if (run := own_run()) is not None:
        if run.run_nested is not None:
            return run.run_nested(run, args, kwargs)
    elif (scope := requesting()) is not None and not _force_eager():
        return Run(scope, engine, args, kwargs).execute()
    if _process_wide_scopes:  # which a hook on a device's thread would obey
        with torch.autograd.set_multithreading_enabled(False):
            return _run_eagerly(engine, args, kwargs)
    return _run_eagerly(engine, args, kwargs)


def _run_eagerly(engine: Any, args: Any, kwargs: Any) -> Any:
    with _switch_lock:
        pass
    return run_in_cpp(engine, *args, **kwargs)


def _switch_off() -> None:
    if _switch_lock._is_owned():  # type: ignore[attr-defined]
        _C.set_autograd_compiler(None, False)
        _switch_lock.release()


def _begin_capture() -> Any:
    run = take_over()
    is_limited = run.scope.fallback is not None
    if is_limited or history.is_logged():
        run.record = history.admit(run.nodes, run.id, is_limited)
    instance = torch._dynamo.compiled_autograd.AutogradCompilerInstance
    return instance(run.scope.compiler_fn)  # type: ignore[arg-type]


def take_over() -> Run:
    """Called as soon as the engine has handed a backward to Python."""
    run = own_run()
    if run is None:
        raise RuntimeError(
            "Compiled autograd was handed a backward that did not start in Python's "
            "autograd engine, such as one started from C++."
        )
    _switch_off()
    return run


def own_run() -> Run | None:
    """The innermost compiled backward that the calling thread is inside."""
    run = _run
    return run if run is not None and run.thread == get_ident() else None


def _force_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def is_enabled() -> bool:
    return requesting() is not None and not _force_eager() and own_run() is None


def is_enabled_force_eager() -> bool:
    return requesting() is not None and _force_eager()


def is_disabled() -> bool:
    scope = governing()
    return (scope is not None and scope.compiler_fn is None) or own_run() is not None


def in_graph() -> bool:
    run = own_run()
    return run is not None and run.in_graph


def reset() -> None:
    with _switch_lock:
        if _run is not None and _run.thread is not None:
            raise AssertionError(
                "Cannot reset while in_compiled_autograd_region is True"
            )
        _process_wide_scopes.clear()
        _C.set_autograd_compiler(None, False)
        _C.set_verbose_logger(None)
        _C.clear_cache()
        fallback.reset()
        history.reset()


def _forget_other_threads() -> None:
    """The child of a fork has only the thread that forked."""
    for call, thread in list(_threads_in_backward.items()):
        if thread != get_ident():
            del _threads_in_backward[call]
    if own_run() is None:
        _C.set_autograd_compiler(None, False)
        _switch_lock._at_fork_reinit()  # type: ignore[attr-defined]
        if _run is not None:
            # That backward may hold the engine's mutex for good, so it never ends.
            _run.thread = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
