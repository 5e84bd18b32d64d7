"""
Makes Dynamo compile a backward graph without breaks, or report the node that breaks it.

Only Dynamo knows whether a hook or backward function can be traced, and it is called
from inside the user's compiler_fn. So before calling a graph, the caller stores a
Request in its Run, and convert_frame applies it through as_requested(). Dynamo then
raises NotTraced instead of breaking the graph. No part of the graph has run by then,
so the caller can cut it at that node and go on.

If no split can help, and Dynamo would raise or skip the frame, it raises Failed
instead, and the caller can run the graph uncompiled.
"""

import contextlib
import dataclasses
import re
from collections.abc import Generator, Sequence
from typing import Any

import torch

from .. import config, graph_break_hints
from ..exc import (
    FailOnRecompileLimitHit,
    RecompileError,
    unimplemented,
    Unsupported,
    UserError,
)
from ..resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from . import dispatch
from .fallback import describe
from .scope import Scope


# If a segment with hooks or Python backward functions is compiled more often than this,
# that code differs between blocks or iterations, and is run eagerly instead.
_MAX_COMPILES_WITH_PYTHON = 4
_SIZES_SOURCE = "L['sizes']"
# These errors occur only if the user has opted in to them, so they cause no fallback.
_ASKED_FOR = FailOnRecompileLimitHit, RecompileError


@dataclasses.dataclass(slots=True)
class Request:
    # The graph's first argument. It identifies the graph's frame in convert_frame.
    inputs: list[torch.Tensor]
    # For a segment, its SegmentGraph.
    segment: Any = None
    # The graph's second argument, `sizes`.
    sizes: Sequence[int] = ()
    # Whether a graph break raises NotTraced, and whether it does with fullgraph=True.
    may_split: bool = True
    overrides_fullgraph: bool = False
    # Whether Inductor should generate random numbers with eager's kernels.
    draws_as_eager: bool = False
    # Whether Dynamo is to trace ops whose results depend on data, such as item().
    scalar_outputs: bool = False
    touched_grad: bool = False


class NotTraced(BaseException):
    """
    Dynamo cannot trace the graph without a graph break. This is not an Exception, so
    that neither Dynamo nor a wrapper in the user's compiler suppresses it.
    """

    def __init__(self, reason: str, node_name: str = "") -> None:
        self.reason, self.node_name = reason, node_name


class Failed(BaseException):
    """Dynamo cannot compile the graph, and no part of the graph has run yet."""

    def __init__(self, cause: str, will_raise: bool = False) -> None:
        # `will_raise` means that the cause is an exception in the user's own code.
        self.cause, self.will_raise = cause, will_raise


def _current_request() -> Request | None:
    run = dispatch.own_run()
    return run.request if run is not None and run.in_graph else None


@contextlib.contextmanager
def as_requested(frame: Any, fullgraph: bool) -> Generator[None]:
    """Wraps the compile of each frame, and applies the current Request, if any."""
    run, request = dispatch.own_run(), _current_request()
    if run is None or request is None:
        yield
        return

    code = frame.f_code
    is_resumed = code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
    is_first = not is_resumed and _takes(frame, request.inputs)
    try:
        with contextlib.ExitStack() as stack:
            if request.draws_as_eager:
                stack.enter_context(torch._inductor.config.patch(fallback_random=True))
            if is_first or _is_graph(code.co_filename):
                stack.enter_context(_bounded_fusions())
            if request.scalar_outputs and (is_first or _is_graph(code.co_filename)):
                stack.enter_context(_scalar_outputs())
            if is_first:
                stack.enter_context(_dynamic_sizes(request, run.scope))
                stack.enter_context(_whole(request, fullgraph))
            yield
    except Exception as e:
        is_asked_for = fullgraph or isinstance(e, _ASKED_FOR)
        if run.outer is None and (is_asked_for or run.scope.fallback is None):
            raise
        if is_first and (
            layouts := {t.layout for t in request.inputs} - {torch.strided}
        ):
            raise Failed(f"Dynamo cannot take a {layouts.pop()} tensor") from None
        is_skip = isinstance(e, (Unsupported, UserError)) or config.suppress_errors
        if not (is_skip or run.may_fall_back):
            raise
        cause = _place(e) + describe(e)
        if is_first and (not is_skip or fullgraph or _is_graph(code.co_filename)):
            will_raise = getattr(e, "gb_type", "") == "Observed exception"
            raise Failed(cause, will_raise) from None
        if is_skip:
            raise
        # Part of the graph has already run, so have Dynamo skip this frame and go on.
        run.causes.append(cause)
        raise Unsupported(cause) from e


@contextlib.contextmanager
def _whole(request: Request, fullgraph: bool) -> Generator[None]:
    segment = request.segment
    has_python = segment is not None and segment.has_python
    with contextlib.ExitStack() as stack:
        if segment is not None:
            segment.compiles += 1
            # A CUDA graph replay overwrites the outputs of the previous replay. A
            # segment runs once per block, while its earlier outputs are still in use.
            stack.enter_context(torch._dynamo.override_cudagraphs(fwd=False))
        if not request.may_split:
            yield
            return
        if has_python and segment.compiles > _MAX_COMPILES_WITH_PYTHON:
            raise NotTraced("it keeps being compiled again")

        stack.enter_context(torch._dynamo.error_on_graph_break(True))
        try:
            yield
        except Exception as e:
            name = _node_name(e)
            is_break = isinstance(e, (Unsupported, UserError)) or config.suppress_errors
            may_pass = request.overrides_fullgraph or request.touched_grad
            if (fullgraph and not may_pass) or not (is_break or name or has_python):
                raise
            if isinstance(e, Unsupported):
                e.remove_from_stats()
            raise NotTraced(f"{type(e).__name__}: {e}", name) from None


def _takes(frame: Any, inputs: list[torch.Tensor]) -> bool:
    return any(
        value is inputs or (type(value) is tuple and value and value[0] is inputs)
        for value in frame.f_locals.values()
    )


def _dynamic_sizes(request: Request, scope: Scope) -> Any:
    """
    Makes the request's sizes dynamic for this compile. Automatic dynamic shapes would
    not, because the graph is new to Dynamo, which has not seen them change.
    """
    settings: Any = torch.compiler.config
    if request.segment is None and (
        scope.owner is None or not config.automatic_dynamic_shapes
    ):
        # Only the ints become dynamic under _enable() and torch.compile(dynamic=False).
        sources = f"{settings.dynamic_sources},{re.escape(_SIZES_SOURCE)}"
        return settings.patch(dynamic_sources=sources)
    values = [str(size) for size in sorted(set(request.sizes)) if size > 1]
    return settings.patch(dynamic_values=",".join([settings.dynamic_values, *values]))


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


def _is_graph(filename: str) -> bool:
    return filename.startswith("<eval_with_key>")


def _graph_line(error: Exception) -> str:
    frames = getattr(error, "real_stack", None) or ()
    return next((frame.line for frame in frames if _is_graph(frame.filename)), "")


def _node_name(error: Exception) -> str:
    return _graph_line(error).partition(" ")[0]


def _place(error: Exception) -> str:
    formula = re.search(r"_ops_(\w+)\(|\.ops\.([\w.]+)\(", _graph_line(error))
    return f"in {formula[1] or formula[2]}, " if formula else ""


def check_grad_access() -> None:
    """See Note [Segments and steps in a compiled backward]"""
    request = _current_request()
    if request is not None and request.segment is not None:
        request.touched_grad = True
        unimplemented(
            gb_type="Access to .grad in a segment of a compiled backward",
            context="",
            explanation="Compiled autograd stores the gradients of a segment after it "
            "has run, so code that reads or writes .grad runs eagerly between segments.",
            hints=[*graph_break_hints.FUNDAMENTAL],
        )


def check_data_write(fullgraph: bool) -> None:
    if dispatch.in_graph() and not fullgraph:
        unimplemented(
            gb_type="Assignment to .data in a compiled backward",
            context="",
            explanation="It changes which inputs of the graph share a storage, as "
            "gradients in a flat buffer do, and AOTAutograd cannot follow that.",
            hints=[*graph_break_hints.SUPPORTABLE],
        )
