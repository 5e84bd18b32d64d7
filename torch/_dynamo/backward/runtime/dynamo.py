"""
Makes Dynamo compile a segment without breaks, or report the node that stops it.

Only Dynamo knows whether a hook or backward function can be traced, and it is called
from inside the user's compiler_fn. So a segment is called through a Request, which
convert_frame applies through as_requested(). Dynamo then raises NotTraced instead of
breaking the graph. No part of the segment has run by then, so the caller can cut it at
that node and go on.

If no split can help, and Dynamo would raise or skip the frame, it raises Failed
instead, and the caller can run the graph uncompiled.
"""

import contextlib
import dataclasses
import re
from collections.abc import Generator
from typing import Any, TYPE_CHECKING

import torch
from torch.fx import Node

from ... import config
from ...exc import FailOnRecompileLimitHit, RecompileError, Unsupported, UserError
from ...resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from ..engine import interrupts
from ..engine.run import own_run, Phase, Run
from ..graph import nodes
from ..policy import Fallback
from ..reasons import Kind, Reason


if TYPE_CHECKING:
    from .compilers import CompiledGraph, Version


# If a segment with hooks or Python backward functions is compiled more often than this,
# that code differs between blocks or iterations, and is run eagerly instead.
_MAX_COMPILES_WITH_PYTHON = 4
_SIZES_SOURCE = "L['sizes']"
# These errors occur only if the user has opted in to them, so they cause no fallback.
_ASKED_FOR = FailOnRecompileLimitHit, RecompileError


class NotTraced(BaseException):
    """
    A node of the graph has to be a step. This is not an Exception, so that neither
    Dynamo nor a wrapper in the user's compiler suppresses it.
    """

    def __init__(self, reason: Reason, node: Node | None = None) -> None:
        self.reason, self.node = reason, node


class Failed(BaseException):
    """Dynamo cannot compile the graph, and no part of the graph has run yet."""

    def __init__(self, reason: Reason, will_raise: bool = False) -> None:
        # `will_raise` means that the cause is an exception in the user's own code.
        self.reason, self.will_raise = reason, will_raise


class Unchecked(BaseException):
    """Dynamo is about to compile the graph again, in a call that is not being checked."""


@dataclasses.dataclass(slots=True)
class Request:
    """One call of a segment's graph."""

    run: Run
    graph: "CompiledGraph"
    version: "Version"
    # With checkpoints, a graph break is a step even with fullgraph=True.
    has_checkpoints: bool
    args: tuple[Any, ...]
    # Whether a new compile has to raise Unchecked.
    skips_check: bool = False
    # Whether Dynamo is tracing a frame in which it may raise NotTraced.
    may_stop: bool = False

    def call(self) -> Any:
        global _request
        outer = _request
        try:
            _request = self
            return self.version.fn(*self.args)
        finally:
            _request = outer


_request: Request | None = None


def current_request() -> Request | None:
    request = _request
    if request is None or request.run is not own_run():
        return None
    return request if request.run.phase is Phase.GRAPH else None


@contextlib.contextmanager
def as_requested(frame: Any, fullgraph: bool) -> Generator[None]:
    """Wraps the compile of each frame, and applies the current Request, if any."""
    request = current_request()
    if request is None:
        yield
        return

    run, code = request.run, frame.f_code
    is_resumed = code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
    is_first = not is_resumed and _takes(frame, request.args[0])
    is_graph = code.co_filename.startswith("<eval_with_key>")
    if is_first and request.skips_check:
        raise Unchecked
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupts.passed_through())
            stack.enter_context(run.stopwatch.running())
            if request.graph.has_python:
                # A hook that adds noise must not change a run's results by being traced.
                stack.enter_context(torch._inductor.config.patch(fallback_random=True))
            if is_first or is_graph:
                stack.enter_context(_eager_layouts())
                stack.enter_context(_bounded_fusions())
            if request.graph.reads_seed_on_host:
                # Inductor then leaves the seed on the host, and records no CUDA graph.
                stack.enter_context(torch._inductor.config.patch(graph_partition=False))
            if request.graph.needs_scalar_outputs and (is_first or is_graph):
                stack.enter_context(_scalar_outputs())
            if is_first:
                stack.enter_context(_dynamic_indices(request))
                stack.enter_context(_dynamic_sizes(request))
                stack.enter_context(_first_frame(request, fullgraph))
            yield
    except Exception as e:
        is_asked_for = fullgraph or isinstance(e, _ASKED_FOR)
        fallback = run.policy.fallback
        if fallback is Fallback.IF_WRONG or (is_asked_for and run.outer is None):
            raise
        layouts = {t.layout for t in request.args[0]} - {torch.strided}
        if is_first and layouts:
            raise Failed(Reason(Kind.LAYOUT, str(layouts.pop()))) from None
        is_skip = _is_graph_break(e)
        if not is_skip and fallback is Fallback.NEVER:
            raise
        node = _failed_node(request, e)
        reason = Reason.of_error(e, nodes.label(node) if node else "")
        if is_first and (not is_skip or fullgraph or is_graph):
            raise Failed(reason, _raises(e)) from None
        if is_skip:
            raise
        # Part of the graph has already run, so have Dynamo skip this frame and go on.
        run.reasons.append(reason)
        raise Unsupported(str(reason)) from e


@contextlib.contextmanager
def _first_frame(request: Request, fullgraph: bool) -> Generator[None]:
    graph, version, policy = request.graph, request.version, request.run.policy
    splits_at_breaks = policy.splits_at_graph_breaks or not graph.is_whole
    with contextlib.ExitStack() as stack:
        if not graph.is_whole:
            # A CUDA graph replay overwrites the outputs of the previous replay. A
            # segment runs once per block, while its earlier outputs are still in use.
            stack.enter_context(torch._dynamo.override_cudagraphs(fwd=False))
        if not version.may_split:
            yield
            return
        # _enable() keeps the errors and recompiles of a graph that it gets whole.
        avoids_failures = splits_at_breaks or policy.screens
        is_over = version.compiles >= _MAX_COMPILES_WITH_PYTHON
        if avoids_failures and graph.has_python and is_over:
            raise NotTraced(Reason(Kind.RECOMPILES))

        if splits_at_breaks:
            stack.enter_context(torch._dynamo.error_on_graph_break(True))
        try:
            request.may_stop = True
            yield
            version.compiles += 1
        except Exception as e:
            node, is_break = _failed_node(request, e), _is_graph_break(e)
            if splits_at_breaks:
                is_step = is_break or node is not None or graph.has_python
            else:
                # The whole frame is lost, and a step would save the rest of it.
                is_step = node is not None and nodes.is_python(node) and not _raises(e)
            is_strict = fullgraph and not request.has_checkpoints
            if is_strict or not (is_step and avoids_failures):
                raise
            if isinstance(e, Unsupported):
                e.remove_from_stats()
            reason = Reason.of_error(e)
            if is_break:
                reason = Reason(Kind.GRAPH_BREAK, detail=str(e))
            raise NotTraced(reason, node) from None
        finally:
            request.may_stop = False


def _is_graph_break(error: Exception) -> bool:
    return isinstance(error, (Unsupported, UserError)) or config.suppress_errors


def _raises(error: Exception) -> bool:
    """Whether Dynamo has stopped because the code that it traced raises."""
    return getattr(error, "gb_type", "") == "Observed exception"


def _failed_node(request: Request, error: Exception) -> Node | None:
    return request.graph.node_in(getattr(error, "real_stack", None))


def _takes(frame: Any, inputs: list[torch.Tensor]) -> bool:
    """compiler_fn may have copied or wrapped the graph, so its code would not tell."""
    return any(
        value is inputs or (type(value) is tuple and value and value[0] is inputs)
        for value in frame.f_locals.values()
    )


def _dynamic_indices(request: Request) -> Any:
    settings: Any = torch.compiler.config
    sources = (
        re.escape(f"{_SIZES_SOURCE}[{i}]") for i in sorted(request.graph.indices)
    )
    return settings.patch(
        dynamic_sources=",".join([settings.dynamic_sources, *sources])
    )


def _dynamic_sizes(request: Request) -> Any:
    """
    Makes the request's sizes dynamic for this compile. Automatic dynamic shapes would
    not, because the graph is new to Dynamo, which has not seen them change.
    """
    settings: Any = torch.compiler.config
    if request.graph.is_whole and not (
        request.run.policy.has_dynamic_tensors and config.automatic_dynamic_shapes
    ):
        # Only the ints become dynamic under _enable() and torch.compile(dynamic=False).
        sources = f"{settings.dynamic_sources},{re.escape(_SIZES_SOURCE)}"
        return settings.patch(dynamic_sources=sources)
    sizes = [s for i, s in enumerate(request.args[1]) if i not in request.graph.indices]
    values = [str(size) for size in sorted(set(sizes)) if size > 1]
    return settings.patch(dynamic_values=",".join([settings.dynamic_values, *values]))


def _eager_layouts() -> Any:
    """
    See Note [The strides of a fallback kernel]. The forward has chosen the layout of each
    saved tensor, so to give convolutions another one would only add copies.
    """
    settings: Any = torch._inductor.config
    return settings.patch(fallback_keeps_strides=True, layout_optimization=False)


def _bounded_fusions() -> Any:
    """
    Limits Inductor's fusions by the memory that they allocate. A backward starts at its
    peak memory, with every saved tensor alive, and should free them as it goes.
    """
    settings: Any = torch._inductor.config
    ratio = settings.max_fusion_allocation_ratio
    return settings.patch(max_fusion_allocation_ratio=0.05 if ratio is None else ratio)


def _scalar_outputs() -> Any:
    return config.patch(  # type: ignore[attr-defined]
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    )
