"""
Where compiled autograd is on, and with which compiler.

Entering a scope only sets a context variable. See Note [Compiled autograd scopes] for
how a backward acts on it.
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
        # None is for _enable() and the config. They raise what the engine or the compiler
        # raises, and fall back only where a compiled backward would be wrong.
        self.fallback = fallback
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
        self.parent = _innermost_scope.get()
        enabled = self.compiler_fn is not None
        lent = self.parent is not None and self.parent.lends_config
        if enabled:
            _prepare()
        if self.process_wide:
            self.lends_config = lent
            _process_wide_scopes.append(self)
        elif enabled or lent or self.owner is not None:
            self.lends_config = enabled and not config_set_by_user()
            self._revert_config = _patch_config[enabled]()
        _innermost_scope.set(self)

    def __exit__(self, *exc_info: object) -> None:
        if self in _process_wide_scopes:
            _process_wide_scopes.remove(self)
        # A token would not do: fixtures and generators leave a scope from another
        # context than they entered it in.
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
    """The scope that applies to the calling thread or task."""
    scope = _innermost_scope.get()
    while scope is not None:
        if not scope.process_wide or scope in _process_wide_scopes:
            return scope
        scope = scope.parent
    return next(reversed(_process_wide_scopes.copy()), None)


def requesting() -> Scope | None:
    """The scope that asks for the caller's next backward to be compiled."""
    scope = governing()
    if scope is None or scope.compiler_fn is None:
        return None
    return scope if scope.process_wide or config.compiled_autograd else None


def config_set_by_user() -> bool:
    """Whether a function that is compiled now should turn compiled autograd on."""
    scope = _innermost_scope.get()
    return config.compiled_autograd and not (scope is not None and scope.lends_config)


def _prepare() -> None:
    # The import stores state in the thread, so it must precede the backward. It is
    # deferred because of circular dependencies.
    if torch.cuda.is_available():
        from torch._inductor import cudagraph_trees  # noqa: F401
    compiled_autograd = torch._dynamo.compiled_autograd
    if compiled_autograd.snapshot_verbose_logging_enabled():
        log: Any = compiled_autograd.verbose_log
        torch._C._dynamo.compiled_autograd.set_verbose_logger(log)
