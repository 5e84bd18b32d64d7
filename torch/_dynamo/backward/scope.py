"""
Tracks where compiled autograd is enabled, and with which compiler.

A Scope is one entry into a context that turns compiled autograd on or off. Entering it
only sets a context variable, so that each thread and asyncio task has its own. A backward
reads that as it starts. See Note [The switch of compiled autograd].
"""

from collections.abc import Callable
from contextvars import ContextVar
from threading import get_ident
from typing import Any

import torch
from torch.autograd.variable import _ExecutionEngine, Variable

from .. import config
from .engine import switch
from .engine.run import own_run, Run
from .policy import Policy


innermost: ContextVar["Scope | None"] = ContextVar("compiled_autograd", default=None)
process_wide_scopes: list["Scope"] = []

_patch_config = {
    value: config._make_closure_patcher(compiled_autograd=value)  # type: ignore[attr-defined]
    for value in (False, True)
}


class Scope:
    """One entry into a context that turns compiled autograd on or off."""

    def __init__(
        self,
        policy: Policy | None,
        *,
        process_wide: bool = False,
        owner: object = None,
    ) -> None:
        # None turns compiled autograd off.
        self.policy = policy
        # If set, the scope also covers threads that are in no scope, ignores
        # config.compiled_autograd, and ends on reset(). _enable() works this way.
        self.process_wide = process_wide
        # The user-facing context manager that created this scope, if any.
        self.owner = owner
        self.parent: Scope | None = None
        # Whether config.compiled_autograd is true only because a scope has set it.
        self.has_set_config = False
        self._revert_config: Callable[[], None] | None = None

    def __enter__(self) -> None:
        _install_engine()
        self.parent = innermost.get()
        enabled = self.policy is not None
        set_by_parent = self.parent is not None and self.parent.has_set_config
        if enabled:
            _prepare()
        if self.process_wide:
            self.has_set_config = set_by_parent
            process_wide_scopes.append(self)
        elif enabled or set_by_parent or self.owner is not None:
            self.has_set_config = enabled and not config_set_by_user()
            self._revert_config = _patch_config[enabled]()
        innermost.set(self)

    def __exit__(self, *exc_info: object) -> None:
        if self in process_wide_scopes:
            process_wide_scopes.remove(self)
        # ContextVar.reset(token) would not work here: fixtures and generators may exit
        # a scope in another Context than the one in which they entered it.
        last = scope = innermost.get()
        while scope is not None and scope is not self:
            scope = scope.parent
        if scope is None:
            return
        innermost.set(self.parent)
        if self._revert_config is not None:
            self._revert_config()
        if last is not self:
            raise AssertionError(
                "Nested Compiled Autograd Contexts must return before their parent context"
            )


def governing() -> Scope | None:
    """Returns the scope that applies to the calling thread or task."""
    scope = innermost.get()
    while scope is not None:
        if not scope.process_wide or scope in process_wide_scopes:
            return scope
        scope = scope.parent
    return next(reversed(process_wide_scopes.copy()), None)


def _requested() -> Policy | None:
    """Returns the policy under which to compile the caller's next backward, if any."""
    scope = governing()
    if scope is not None and (scope.process_wide or config.compiled_autograd):
        return scope.policy
    return None


def _force_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def is_enabled() -> bool:
    return _requested() is not None and not _force_eager() and own_run() is None


def is_enabled_force_eager() -> bool:
    return _requested() is not None and _force_eager()


def is_disabled() -> bool:
    scope = governing()
    return (scope is not None and scope.policy is None) or own_run() is not None


def config_set_by_user() -> bool:
    """
    Whether config.compiled_autograd was set by the user, and not by a scope. Only then
    should a function that is compiled now turn compiled autograd on.
    """
    scope = innermost.get()
    return config.compiled_autograd and not (scope is not None and scope.has_set_config)


def _prepare() -> None:
    # Importing cudagraph_trees stores thread-local state, so it must happen before the
    # backward. It is not at the top of the file because of circular dependencies.
    if torch.cuda.is_available():
        from torch._inductor import cudagraph_trees  # noqa: F401
    compiled_autograd = torch._dynamo.compiled_autograd
    if compiled_autograd.snapshot_verbose_logging_enabled():
        log: Any = compiled_autograd.verbose_log
        torch._C._dynamo.compiled_autograd.set_verbose_logger(log)


class _ScopedEngine(_ExecutionEngine):
    """Starts each backward as its scope says."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        call = id(kwargs)  # unique for as long as the call lasts
        try:
            switch.threads_in_backward[call] = get_ident()
            if (outer := own_run()) is not None:
                if outer.compiles_nested():
                    return Run(outer.policy.nested(), self, args, kwargs).execute()
            elif (policy := _requested()) is not None and not _force_eager():
                return Run(policy, self, args, kwargs).execute()
            if process_wide_scopes:  # which a hook on a device's thread would obey
                with torch.autograd.set_multithreading_enabled(False):
                    return switch.run_eagerly(self, *args, **kwargs)
            return switch.run_eagerly(self, *args, **kwargs)
        finally:
            switch.threads_in_backward.pop(call, None)


def _install_engine() -> None:
    """Until a process enters its first scope, its backwards go straight to C++."""
    engine = Variable._execution_engine
    if type(engine) is _ExecutionEngine:
        with switch.lock:
            engine.__class__ = _ScopedEngine
            switch.note_older_backwards()
