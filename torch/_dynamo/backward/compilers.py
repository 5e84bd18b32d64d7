"""The default compiler_fn, and a cache of each compiler_fn's result for a graph."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from .. import config
from ..backends.registry import get_default_backend
from ..eval_frame import OptimizedModule
from .calls import is_python
from .dispatch import Run
from .fallback import NotCompiled
from .loops import needs_scalar_outputs
from .scope import CompilerFn, Scope
from .tracing import Failed, Request


@dataclasses.dataclass(frozen=True)
class DefaultCompiler:
    """torch.compile with a snapshot of its arguments. Equal ones share their results."""

    kwargs: dict[str, Any]

    @classmethod
    def current(cls) -> "DefaultCompiler":
        kwargs: dict[str, Any] = {"backend": get_default_backend()}
        for name, value in config.compiled_autograd_kwargs_override.items():
            # The user may go on to change `options` in place.
            kwargs[name] = value.copy() if isinstance(value, dict) else value
        return cls(kwargs)

    def __call__(self, gm: GraphModule) -> Callable[..., Any]:
        return torch.compile(gm, **self.kwargs)


def default_compiler(gm: GraphModule) -> Callable[..., Any]:
    return DefaultCompiler.current()(gm)


class CompilerChoice:
    """Gives the compiler for each call of one captured backward."""

    def __init__(self) -> None:
        self._first: CompilerFn | None = None

    def choose(self, scope: Scope) -> CompilerFn:
        compiler_fn = scope.compiler_fn
        if compiler_fn is None:
            raise AssertionError("compiled autograd is off in this scope")
        if compiler_fn is default_compiler:
            return DefaultCompiler.current()
        # _enable() and the config make a new compiler on each call, so these share the
        # first one.
        if scope.owner is None:
            if self._first is None:
                self._first = compiler_fn
            return self._first
        return compiler_fn


@dataclasses.dataclass(slots=True)
class Version:
    compiler_fn: CompilerFn
    fn: Callable[..., Any]
    draws_as_eager: bool
    # Why Dynamo could not compile it, if it has tried and failed.
    failure: str = ""


class CompiledVersions:
    """
    The result of each compiler_fn for one graph. The C++ cache is keyed by the graph
    alone, and keeps only the result of the first compiler_fn.
    """

    def __init__(self, graph: GraphModule) -> None:
        self.graph = graph
        # Dynamo cannot trace the stub that a lazy subgraph has for a forward, and making a
        # GraphModule puts the stubs of its subgraphs back.
        for module in graph.modules():
            _LazyGraphModule.force_recompile(module)  # type: ignore[arg-type]
        self._needs_scalar_outputs = needs_scalar_outputs(graph)
        # Bounded, as a loop may well make a new compiler for each step.
        self._own: deque[Version] = deque(maxlen=8)

    def get(self, compiler_fn: CompilerFn) -> Version:
        for version in self._own:
            if version.compiler_fn == compiler_fn:
                return version
        # A hook that adds noise should not change a run's results by being traced.
        draws_as_eager = isinstance(compiler_fn, DefaultCompiler) and any(
            map(is_python, self.graph.graph.nodes)
        )
        version = Version(compiler_fn, self._compile(compiler_fn), draws_as_eager)
        self._own.append(version)
        return version

    def call(
        self, compiler_fn: CompilerFn, run: Run, request: Request, *args: Any
    ) -> Any:
        """Calls the graph, uncompiled if need be. Raises NotTraced if splitting may help."""
        version, will_raise = self.get(compiler_fn), False
        if not (version.failure and run.may_fall_back):
            request.draws_as_eager = version.draws_as_eager
            request.scalar_outputs = self._needs_scalar_outputs
            run.request = request
            try:
                return version.fn(*args)
            except Failed as e:
                version.failure, will_raise = e.cause, e.will_raise
            finally:
                run.request = None
        if not (run.may_fall_back or will_raise):
            raise NotCompiled(version.failure)
        # If the error turns out to be the user's, the next call is compiled again.
        failure, version.failure = version.failure, ""
        result = self.graph.forward(*args)
        version.failure = failure
        run.causes.append(failure)
        return result

    def _compile(self, compiler_fn: CompilerFn) -> Callable[..., Any]:
        compiled = compiler_fn(self.graph)
        if (
            type(compiled) is OptimizedModule
            and compiled._orig_mod is self.graph
            and not any(
                m._forward_pre_hooks or m._forward_hooks for m in (compiled, self.graph)
            )
        ):
            # Two Module.__call__ with no hooks to run are a tenth of a small backward.
            return compiled.dynamo_ctx(self.graph.forward)
        return compiled
