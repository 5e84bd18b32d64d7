"""
Takes one backward through the C++ engine with compiled autograd on.

A KeyboardInterrupt can be raised after any call, even in a `finally` block. So
Run._close() is idempotent, and is called twice.
"""

import enum
import functools
import itertools
import logging
import os
import traceback
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch._logging import getArtifactLogger
from torch.autograd import _stream_log
from torch.utils.checkpoint import CheckpointFunction

from .. import report
from ..graph.order import reachable
from ..policy import Fallback, Policy
from ..reasons import Kind, Reason
from . import acting_hooks, budget, cuda_graphs, ddp, fallback, interrupts, switch
from .fallback import NotCompiled
from .own_backward import does_all_the_work
from .stopwatch import Stopwatch


recompiles_log = getArtifactLogger(__name__, "recompiles")


class Arguments(NamedTuple):
    """The arguments of the engine's run_backward()."""

    tensors: Sequence[Any]
    grad_tensors: Sequence[torch.Tensor | None]
    keep_graph: bool
    create_graph: bool
    inputs: Sequence[Any] = ()
    allow_unreachable: bool = False
    accumulate_grad: bool = False
    disallow_implicit_grad_accumulation: bool = False


class Phase(enum.Enum):
    # The engine has changed nothing, so the backward could still run eagerly.
    LOOKUP = enum.auto()
    # The same, while the engine is between two nodes of a capture.
    CAPTURE = enum.auto()
    # The engine has swapped a node's saved tensors for fake ones.
    CAPTURE_NODE = enum.auto()
    # The engine has released the saved tensors.
    COMMITTED = enum.auto()
    # The captured graph is running.
    GRAPH = enum.auto()
    # The graph has called the user's code, untraced.
    STEP = enum.auto()


class _Again(BaseException):
    """Leaves the engine, in order to call it again. See Note [Previewing the hooks]."""


_ids = itertools.count()


class Run:
    """A compiled backward in progress. Only one thread at a time can have one."""

    phase = Phase.LOOKUP
    # The name of the autograd node that is being captured.
    _capturing = ""
    # Its entry in the budget, if it missed the engine's cache.
    capture: budget.Capture | None = None
    # Work that has to wait until the C++ engine has returned.
    _deferred: Callable[[], None] | None = None
    # The autograd.Function whose backward is running untraced.
    _function: type | None = None
    # Whether it was started on one of the engine's device threads.
    _is_on_worker = False
    # See Note [Previewing the hooks]
    _is_preview = _has_missed = False

    def __init__(self, policy: Policy, engine: Any, args: Any, kwargs: Any) -> None:
        self.policy, self.engine = policy, engine
        self._args, self._kwargs = args, kwargs
        self.arguments = Arguments(*args, **kwargs)
        self.thread: int | None = get_ident()
        self.outer = own_run()
        # Identifies the outermost backward. A nested one shares its id.
        self.id: int = next(_ids) if self.outer is None else self.outer.id
        # The file and the line in the user's code that started the outermost backward.
        self.line: tuple[str, int] = (
            fallback.user_frame()[1] if self.outer is None else self.outer.line
        )
        self.row = report.row_of(self.line)
        self.row.backwards += self.outer is None
        # Why it is not compiled in full. See Note [Fallback in a compiled backward].
        self.reasons: list[Reason] = [] if self.outer is None else self.outer.reasons
        # The item of `hooks` for each step that has begun.
        self.steps: list[object] = []
        self._multithreading = torch._C._is_multithreading_enabled()
        # Dynamo's frame callback at the place where backward() was called.
        self.caller_callback: Any = get_eval_frame_callback()

    @functools.cached_property
    def nodes(self) -> list[Any]:
        return reachable(self.arguments.tensors)

    @functools.cached_property
    def request(self) -> budget.Request:
        return budget.Request(self)

    @functools.cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.row) if self.outer is None else self.outer.stopwatch

    def execute(self) -> Any:
        result, is_done = None, False
        try:
            if reason := budget.reason_to_skip(self):
                self.reasons.append(reason)
            elif self.policy.may_pass and does_all_the_work(self.arguments.tensors):
                self.row.note("Not needed", [Reason(Kind.OWN_BACKWARD)])
            else:
                result, is_done = self._run_compiled(), True
        except interrupts.Interrupted as e:
            raise e.error from e.error.__cause__
        except Exception as e:
            if not self._may_fall_back_after(e):
                raise
            self.reasons.append(fallback.reason_for(e, self._capturing))
            if self.capture is not None:
                self.capture.account.failure = self.reasons[-1]
        if not is_done:
            # On this thread, so that its hooks see the scope, whatever their device.
            with torch.autograd.set_multithreading_enabled(False):
                result = switch.run_eagerly(self.engine, *self._args, **self._kwargs)
        if self.reasons and self.outer is None:
            self.row.fallbacks += 1
            self.row.note("Fell back", self.reasons)
            fallback.report(self.reasons, self.line)
        return result

    def _may_fall_back_after(self, error: Exception) -> bool:
        if self.phase not in (Phase.LOOKUP, Phase.CAPTURE):
            return False
        if isinstance(error, NotCompiled):
            return self.policy.fallback is not Fallback.NEVER
        # Outside a capture, only C++ can fail. A Python frame is a signal handler's.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if self.phase is Phase.LOOKUP and frame.f_code is not Run._call_engine.__code__:
            return False
        return self.policy.fallback is Fallback.ALWAYS

    def _run_compiled(self) -> Any:
        self._is_preview = self._can_preview() and acting_hooks.any_known()
        while True:
            try:
                return self._call_engine()
            except _Again:
                self._is_preview = not self._is_preview

    def _call_engine(self) -> Any:
        global _run
        args, kwargs = self._args, self._kwargs
        if self._is_preview:
            named = dict(zip(Arguments._fields, args), **kwargs)
            args, kwargs = (), {**named, "keep_graph": True}
        try:
            try:
                # The caller may be a compiled function, but only the compiler is to trace.
                set_eval_frame(None)
                if not self._has_missed:
                    self._screen()
                switch.lock.acquire()
                if not self._is_alone() or _run is not self.outer:
                    raise NotCompiled(Reason(Kind.THREAD))
                _run = self
                torch._C._set_multithreading_enabled(False)
                switch.turn_on(_begin_capture, self.policy.dynamic)
                result = switch.run_in_cpp(self.engine, *args, **kwargs)
                if self._deferred is not None:
                    self._deferred()
                return result
            finally:
                self._close()
        finally:
            self._close()

    def _screen(self) -> None:
        spans = _stream_log.on_other_streams()
        if spans and _stream_log.any_within(spans, self.nodes):
            raise NotCompiled(Reason(Kind.STREAM))
        if ddp.any_exist():
            ddp.screen(self)
        if self.policy.keeps_cuda_graphs and cuda_graphs.has_recorded_forward(self):
            raise NotCompiled(Reason(Kind.CUDA_GRAPHS))
        if self.policy.screens:
            fallback.check_modes(self.arguments)
            budget.screen(self)

    def _is_alone(self) -> bool:
        """Whether no other thread can be about to read the switch."""
        threads = switch.threads()
        own = threads.count(self.thread)  # type: ignore[arg-type]
        # The engine runs a device's nodes on a thread of its own. If this is started from
        # there, the backward that they belong to is listed too, and is long under way.
        self._is_on_worker = (
            own == 1 and torch._C._current_graph_task_id() != -1
            if self.outer is None
            else self.outer._is_on_worker
        )
        return len(threads) - own <= self._is_on_worker

    def _close(self) -> None:
        global _run
        switch.turn_off()
        if _run is self:
            _run = self.outer
        self._deferred = None
        if self._has_missed:
            self.stopwatch.stop()
        torch._C._set_multithreading_enabled(self._multithreading)
        set_eval_frame(self.caller_callback)
        interrupts.release()

    def _can_preview(self) -> bool:
        return self.policy.screens and not self.arguments.keep_graph

    def begin_capture(self) -> None:
        interrupts.hold()
        if not self._has_missed:
            self._has_missed = True
            if self.policy.screens:
                self.request.decide(has_missed=True)
            if self.policy.screens or recompiles_log.isEnabledFor(logging.DEBUG):
                self.capture = self.request.charge()
                if change := self.capture.change:
                    text = "Capturing the backward at %s:%d again: %s"
                    recompiles_log.debug(text, *self.line, change)
                    if self.row.captures:
                        self.row.note("Captured again", [change])
            if self._can_preview() and not self._is_preview:
                raise _Again
        self.phase = Phase.CAPTURE
        self.row.captures += 1
        self.stopwatch.start()

    def between_nodes(self) -> None:
        """Called where the engine has restored the tensors that it swapped."""
        self.phase = Phase.CAPTURE
        interrupts.check()

    def enter_node(self, name: str) -> None:
        self.phase, self._capturing = Phase.CAPTURE_NODE, name

    def end_capture(self) -> None:
        self._capturing = ""

    def commit(self) -> None:
        """From here on, an error is raised and does not cause a fallback."""
        self.phase = Phase.COMMITTED
        if self._has_missed:
            self.stopwatch.stop()
        interrupts.release()

    def receive_graph(self, hooks: Sequence[Any], packed: Sequence[Any]) -> None:
        """Called when the engine has a graph to run. The last chance to fall back."""
        is_intact = self.arguments.keep_graph or self._is_preview
        self.phase = Phase.LOOKUP if is_intact else Phase.COMMITTED
        if packed and self.arguments.create_graph:
            # Only the eager engine reconnects an unpacked tensor to its grad_fn.
            raise NotCompiled(Reason(Kind.CREATE_GRAPH, " and saved tensor hooks"))
        if is_intact and self.policy.screens:
            acting_hooks.screen(hooks)
        if self._is_preview:
            raise _Again
        self.commit()

    def call_graph(self, fn: Callable[..., Any], *args: Any) -> Any:
        try:
            self.phase = Phase.GRAPH
            return fn(*args)
        finally:
            self.phase = Phase.COMMITTED

    def call_step(
        self,
        fn: Callable[..., Any],
        *args: Any,
        function: type | None = None,
        callback: Any = None,
    ) -> Any:
        """
        Calls fn from the graph, with `callback` as Dynamo's frame callback. `function`
        is the autograd.Function whose backward it is, if any.
        """
        prior = set_eval_frame(callback)
        try:
            self.phase = Phase.STEP
            self._function = function
            return fn(*args)
        finally:
            self._function = None
            self.phase = Phase.GRAPH
            set_eval_frame(prior)

    def defer(self, work: Callable[[], None]) -> None:
        self._deferred = work

    def compiles_nested(self) -> bool:
        """Whether to compile a backward that the user's code starts right now."""
        # CheckpointFunction recomputes with grad mode on, and then calls backward() with
        # grad mode off. Only that last call is compiled.
        return (
            self._deferred is not None
            and self._function is CheckpointFunction
            and not torch.is_grad_enabled()
        )


_run: Run | None = None


def own_run() -> Run | None:
    """The innermost compiled backward that the calling thread is inside."""
    run = _run
    return run if run is not None and run.thread == get_ident() else None


def in_graph() -> bool:
    run = own_run()
    return run is not None and run.phase is Phase.GRAPH


def take_over() -> Run:
    """Called as soon as the engine has handed a backward to Python."""
    run = own_run()
    if run is None:
        raise RuntimeError(
            "Compiled autograd was handed a backward that did not start in Python's "
            "autograd engine, such as one started from C++."
        )
    switch.turn_off()
    return run


def _begin_capture() -> Any:
    # Deferred because that module imports this one.
    from ...compiled_autograd import AutogradCompilerInstance

    run = take_over()
    run.begin_capture()
    return AutogradCompilerInstance()


def reset() -> None:
    with switch.lock:
        if _run is not None and _run.thread is not None:
            raise AssertionError(
                "Cannot reset while in_compiled_autograd_region is True"
            )
        switch.reset()
        fallback.reset()
        budget.reset()
        report.reset()
        acting_hooks.reset()


def _after_fork() -> None:
    is_compiling = own_run() is not None
    switch.forget_other_threads(is_compiling)
    if _run is not None and not is_compiling:
        # That backward may hold the engine's mutex for good, so it never ends.
        _run.thread = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
