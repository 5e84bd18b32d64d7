"""The default compiler_fn, and a cache of each compiler_fn's result for a graph."""

import dataclasses
from collections import deque
from collections.abc import Callable
from traceback import StackSummary
from typing import Any

import torch
from torch._functorch._aot_autograd.double_backward.calls import as_backward
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from ... import config
from ...backends.registry import get_default_backend
from ...eval_frame import OptimizedModule
from ...utils import get_optimize_ddp_mode
from ..engine import cuda_graphs, interrupts
from ..engine.fallback import NotCompiled
from ..engine.run import Run, take_over
from ..graph.nodes import are_plain, argument_of, is_formula, is_python, label
from ..graph.subgraphs import needs_scalar_outputs
from ..policy import CompilerFn, Fallback
from ..reasons import Kind, Reason
from . import check
from .dynamo import Failed, Request, Unchecked


_CHECKS = 2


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

    def needs_whole_graph(self) -> bool:
        """CUDA graphs and the bucket fusion of python_reducer do."""
        kwargs, inductor = self.kwargs, torch._inductor
        options = kwargs.get("options") or inductor.list_mode_options(
            kwargs.get("mode") or "default"
        )
        return bool(
            options.get("triton.cudagraphs", inductor.config.triton.cudagraphs)
            or kwargs["backend"] == "cudagraphs"
            or get_optimize_ddp_mode().startswith("python_reducer")
        )


def default_compiler(gm: GraphModule) -> Callable[..., Any]:
    return DefaultCompiler.current()(gm)


@dataclasses.dataclass(slots=True)
class Version:
    compiler_fn: CompilerFn
    fn: Callable[..., Any]
    # How often Dynamo has compiled it.
    compiles: int = 0
    # Whether Dynamo may raise NotTraced. False once it is known that no split helps.
    may_split: bool = True
    # Why Dynamo could not compile it, if it has tried and failed.
    failure: Reason | None = None
    # How many more of its calls check=True compares. The first is slow, and so tells
    # little about the speed.
    checks_left: int = _CHECKS


class CompiledGraph:
    """
    A segment's graph, and the result of each compiler_fn for it. The C++ cache is keyed
    by the autograd graph alone, and would keep only the result of the first.
    """

    def __init__(self, gm: GraphModule, is_whole: bool, indices: set[int]) -> None:
        """`indices` says which of its `sizes` are indices, and so no tensor's size."""
        self.gm, self.is_whole, self.indices = gm, is_whole, indices
        # Dynamo cannot trace the stub that a lazy subgraph has for a forward, and making a
        # GraphModule puts the stubs of its subgraphs back.
        for module in gm.modules():
            _LazyGraphModule.force_recompile(module)  # type: ignore[arg-type]
        self.reads_seed_on_host = cuda_graphs.reads_seed_on_host(gm.graph)
        self.has_python = any(map(is_python, gm.graph.nodes))
        self.needs_scalar_outputs = needs_scalar_outputs(gm)
        # Bounded, as a loop may well make a new compiler for each step.
        self._versions: deque[Version] = deque(maxlen=8)

    def version(self, compiler_fn: CompilerFn) -> Version:
        for version in self._versions:
            if version.compiler_fn == compiler_fn:
                return version
        with interrupts.passed_through(), take_over().stopwatch.running():
            self._versions.append(Version(compiler_fn, self._compile(compiler_fn)))
        return self._versions[-1]

    def call(
        self, compiler_fn: CompilerFn, run: Run, has_checkpoints: bool, *args: Any
    ) -> Any:
        """Calls the graph, uncompiled if need be. Raises NotTraced if splitting may help."""
        version, will_raise = self.version(compiler_fn), False
        may_fall_back = run.policy.fallback is Fallback.ALWAYS
        failure = version.failure
        if failure is None or not may_fall_back:
            try:
                request = Request(run, self, version, has_checkpoints, args)
                call = self._checked if run.policy.checks else Request.call
                if not run.arguments.create_graph:
                    return call(request)
                # See Note [Higher derivatives of a compiled graph]
                with as_backward():
                    return call(request)
            except Failed as e:
                failure, will_raise = e.reason, e.will_raise
        if not (may_fall_back or will_raise):
            raise NotCompiled(failure)
        # If the error turns out to be the user's, the next call is compiled again.
        version.failure = None
        result = self.gm.forward(*args)
        version.failure = failure
        run.reasons.append(failure)
        return result

    def _checked(self, request: Request) -> Any:
        version, run = request.version, request.run
        if not are_plain(request.args[0]):
            return request.call()
        if not version.checks_left:
            try:
                return dataclasses.replace(request, skips_check=True).call()
            except Unchecked:
                version.checks_left = _CHECKS
        result, agrees = check.run_both(self.gm, request.call, request.args, run.row)
        if agrees:
            version.checks_left -= 1
            return result
        names = (label(node) for node in self.gm.graph.nodes if is_formula(node))
        version.failure = Reason(Kind.MISMATCH, ", ".join(dict.fromkeys(names)))
        if run.policy.fallback is not Fallback.ALWAYS:
            raise NotCompiled(version.failure)
        run.reasons.append(version.failure)
        return result

    def node_in(self, stack: StackSummary | None) -> Node | None:
        """Returns the node that Dynamo was tracing when it had this stack."""
        code = self.gm.forward.__code__
        lines = [f.lineno for f in stack or () if f.filename == code.co_filename]
        if not lines or lines[0] is None:
            return None
        index = self.gm._lineno_map.get(lines[0] - code.co_firstlineno)  # type: ignore[union-attr]
        if index is None:
            return None
        node = list(self.gm.graph.nodes)[index]
        return next(iter(node.users)) if argument_of(node) == "hooks" else node

    def _compile(self, compiler_fn: CompilerFn) -> Callable[..., Any]:
        compiled = compiler_fn(self.gm)
        if (
            type(compiled) is OptimizedModule
            and compiled._orig_mod is self.gm
            and not any(
                m._forward_pre_hooks or m._forward_hooks for m in (compiled, self.gm)
            )
        ):
            # Two Module.__call__ with no hooks to run are a tenth of a small backward.
            return compiled.dynamo_ctx(self.gm.forward)
        return compiled
