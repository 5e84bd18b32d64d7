"""The object behind torch.compiler.compiled_autograd()."""

import functools
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, cast, TypeVar

import torch
from torch.utils._contextlib import context_decorator

from . import autograd_scope, config
from .autograd_scope import CompilerFn, Scope
from .eval_frame import OptimizedModule


_F = TypeVar("_F", bound=Callable[..., Any])


def _default_compiler(gm: torch.fx.GraphModule) -> Callable[..., Any]:
    return torch.compile(gm, **config.compiled_autograd_kwargs_override)


class CompiledAutogradContext:
    """Holds no state of an entry, so it can be entered again, and on many threads."""

    def __init__(
        self, compiler_fn: CompilerFn | None, enabled: bool, dynamic: bool | None
    ) -> None:
        if compiler_fn is not None and not callable(compiler_fn):
            raise TypeError(
                f"compiler_fn must be callable, got {compiler_fn!r}. To name a backend, "
                "pass torch.compile(backend=...), and to turn it off, enabled=False."
            )
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled must be a bool, got {enabled!r}")
        if dynamic is not None and not isinstance(dynamic, bool):
            raise TypeError(f"dynamic must be a bool or None, got {dynamic!r}")
        if compiler_fn is None:
            compiler_fn = _default_compiler
        self._compiler_fn = compiler_fn if enabled else None
        self._dynamic = dynamic

    def _new_scope(self) -> Scope:
        dynamic = self._dynamic
        if dynamic is None:
            dynamic = not config.assume_static_by_default
        return Scope(self._compiler_fn, dynamic, owner=self)

    def __enter__(self) -> None:
        self._new_scope().__enter__()

    def __exit__(self, *exc_info: object) -> None:
        scope = autograd_scope.innermost()
        while scope is not None and scope.owner is not self:
            scope = scope.parent
        if scope is not None:
            scope.__exit__()

    def __call__(self, fn: _F) -> _F:
        if not callable(fn):
            raise TypeError(
                f"Expected a function to decorate, got {type(fn).__name__}. As a "
                "decorator it needs parentheses: @torch.compiler.compiled_autograd()"
            )
        if not inspect.iscoroutinefunction(fn):
            return cast(_F, context_decorator(self._new_scope, fn))

        @functools.wraps(fn)
        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await fn(*args, **kwargs)

        return cast(_F, wrapper)


class CompiledVersions:
    """
    What each compiler has made of one captured graph. The C++ cache is keyed by the
    graph alone, and keeps only the result of the compiler that came first.
    """

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self._graph = graph
        # Bounded, as a loop may well make a new compiler for each step.
        self._own: deque[tuple[CompilerFn, Callable[..., Any]]] = deque(maxlen=8)
        # _enable() and the config make a new compiler on each call, so these share
        # the result of the first one.
        self._shared: Callable[..., Any] | None = None

    def get(self, scope: Scope) -> Callable[..., Any]:
        compiler_fn = scope.compiler_fn
        if compiler_fn is None:
            raise AssertionError("compiled autograd is off in this scope")
        if scope.owner is None:
            if self._shared is None:
                self._shared = self._compile(compiler_fn)
            return self._shared
        for known, compiled_fn in self._own:
            if known == compiler_fn:
                return compiled_fn
        compiled_fn = self._compile(compiler_fn)
        self._own.append((compiler_fn, compiled_fn))
        return compiled_fn

    def _compile(self, compiler_fn: CompilerFn) -> Callable[..., Any]:
        compiled = compiler_fn(self._graph)
        if (
            type(compiled) is OptimizedModule
            and compiled._orig_mod is self._graph
            and not any(
                m._forward_pre_hooks or m._forward_hooks
                for m in (compiled, self._graph)
            )
        ):
            # Two Module.__call__ with no hooks to run are a tenth of a small backward.
            return compiled.dynamo_ctx(self._graph.forward)
        return compiled
