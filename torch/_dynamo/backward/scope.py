"""
Tracks where compiled autograd is enabled, and with which compiler.

A Scope is one entry into a context that turns compiled autograd on or off. Entering it
only sets a context variable. See Note [Compiled autograd scopes] for how a backward
acts on it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.variable import _innermost_scope, _process_wide_scopes

from .. import config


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
        regional: bool | None = False,
        fallback: bool | None = None,
        process_wide: bool = False,
        owner: object = None,
    ) -> None:
        # None turns compiled autograd off.
        self.compiler_fn = compiler_fn
        self.dynamic = dynamic
        self.regional = regional
        # None is for _enable() and config.compiled_autograd. They propagate errors from
        # the engine or the compiler, and fall back to eager only where a compiled
        # backward would be wrong.
        self.fallback = fallback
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
        self.parent = _innermost_scope.get()
        enabled = self.compiler_fn is not None
        set_by_parent = self.parent is not None and self.parent.has_set_config
        if enabled:
            _prepare()
        if self.process_wide:
            self.has_set_config = set_by_parent
            _process_wide_scopes.append(self)
        elif enabled or set_by_parent or self.owner is not None:
            self.has_set_config = enabled and not config_set_by_user()
            self._revert_config = _patch_config[enabled]()
        _innermost_scope.set(self)

    def __exit__(self, *exc_info: object) -> None:
        if self in _process_wide_scopes:
            _process_wide_scopes.remove(self)
        # ContextVar.reset(token) would not work here: fixtures and generators may exit
        # a scope in another Context than the one in which they entered it.
        innermost = scope = _innermost_scope.get()
        while scope is not None and scope is not self:
            scope = scope.parent
        if scope is None:
            return
        _innermost_scope.set(self.parent)
        if self._revert_config is not None:
            self._revert_config()
        if innermost is not self:
            raise AssertionError(
                "Nested Compiled Autograd Contexts must return before their parent context"
            )


def governing() -> Scope | None:
    """Returns the scope that applies to the calling thread or task."""
    scope = _innermost_scope.get()
    while scope is not None:
        if not scope.process_wide or scope in _process_wide_scopes:
            return scope
        scope = scope.parent
    return next(reversed(_process_wide_scopes.copy()), None)


def requesting() -> Scope | None:
    """Returns the scope under which to compile the caller's next backward, if any."""
    scope = governing()
    if scope is None or scope.compiler_fn is None:
        return None
    return scope if scope.process_wide or config.compiled_autograd else None


def config_set_by_user() -> bool:
    """
    Whether config.compiled_autograd was set by the user, and not by a scope. Only then
    should a function that is compiled now turn compiled autograd on.
    """
    scope = _innermost_scope.get()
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
