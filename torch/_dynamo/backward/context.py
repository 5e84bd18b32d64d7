"""The context manager that torch.compiler.compiled_autograd() returns."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast, TypeVar

from torch.utils._contextlib import context_decorator

from .. import config
from .policy import CompilerFn, Fallback, Policy
from .runtime.compilers import default_compiler
from .scope import innermost, Scope


_F = TypeVar("_F", bound=Callable[..., Any])


class CompiledAutogradContext:
    """
    Each __enter__ keeps its state in a new Scope, so one instance can be entered
    repeatedly, and on several threads.
    """

    def __init__(
        self,
        compiler_fn: CompilerFn | None,
        enabled: bool,
        dynamic: bool | None,
        regional: bool | None = False,
        fallback: bool = True,
        check: bool = False,
    ) -> None:
        if compiler_fn is not None and not callable(compiler_fn):
            raise TypeError(
                f"compiler_fn must be callable, got {compiler_fn!r}. To name a backend, "
                "pass torch.compile(backend=...), and to turn it off, enabled=False."
            )
        flags = {"enabled": enabled, "fallback": fallback, "check": check}
        for name, flag in flags.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, got {flag!r}")
        for name, value in (("dynamic", dynamic), ("regional", regional)):
            if value is not None and not isinstance(value, bool):
                raise TypeError(f"{name} must be a bool or None, got {value!r}")
        self._compiler_fn, self._enabled, self._dynamic = compiler_fn, enabled, dynamic
        self._regional = regional
        self._fallback, self._check = fallback, check

    def _policy(self) -> Policy:
        compiler_fn, dynamic = self._compiler_fn, self._dynamic
        is_default = compiler_fn is None
        return Policy(
            default_compiler if compiler_fn is None else compiler_fn,
            not config.assume_static_by_default if dynamic is None else dynamic,
            keeps_first_compiler=False,
            hoists_hooks=False,
            regional=self._regional if is_default else bool(self._regional),
            splits_at_graph_breaks=is_default,
            fallback=Fallback.ALWAYS if self._fallback else Fallback.NEVER,
            screens=True,
            supports_cpp_reducer=True,
            has_dynamic_tensors=True,
            traces_side_effects=False,
            keeps_cuda_graphs=is_default and self._fallback,
            may_pass=is_default and self._regional is None,
            checks=self._check,
        )

    def _new_scope(self) -> Scope:
        return Scope(self._policy() if self._enabled else None, owner=self)

    def __enter__(self) -> None:
        self._new_scope().__enter__()

    def __exit__(self, *exc_info: object) -> None:
        scope = innermost.get()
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
