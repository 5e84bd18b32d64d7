"""
Detects and reports the reasons for which a backward falls back to eager.

Note [Fallback in a compiled backward]
How a failure is handled depends on how far the backward has got:

- Until the engine has finished its capture, the autograd graph can still be run by the
  eager engine instead. The exception is while the engine has swapped a node's saved
  tensors for fake ones. See Phase in run.py.
- After the capture, the engine has released the saved tensors. If the captured graph
  fails to compile, its forward() is run uncompiled. See runtime/compilers.py.

Either way, no part of the backward runs twice. The warning is issued only after the
backward has finished, because an error in the user's own code also makes a capture or a
compile fail.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch._logging import getArtifactLogger
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode

from ...utils import counters
from ..reasons import Kind, Reason


graph_break_log = getArtifactLogger(__name__, "graph_breaks")

_TORCH = os.path.dirname(torch.__file__) + os.sep
_warned: set[Reason] = set()


class NotCompiled(RuntimeError):
    """A reason to fall back to eager. The user sees it only with fallback=False."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Compiled autograd cannot compile this backward, and fallback=False: {self.reason}"


def reset() -> None:
    _warned.clear()


def check_modes(arguments: Any) -> None:
    """Raises for the modes in which a captured graph would not match eager."""
    if torch._C._are_functorch_transforms_active():
        raise NotCompiled(Reason(Kind.TRANSFORM))
    if arguments.create_graph and not arguments.keep_graph:
        # It would be too late to fall back, if the graph turns out to have to.
        raise NotCompiled(Reason(Kind.CREATE_GRAPH, " and retain_graph=False"))
    if torch.is_anomaly_enabled():
        raise NotCompiled(Reason(Kind.ANOMALY_MODE))
    if torch._C._len_torch_dispatch_stack():
        mode = type(_get_current_dispatch_mode()).__name__
        raise NotCompiled(Reason(Kind.DISPATCH_MODE, mode))
    if forward_ad._current_level >= 0:
        raise NotCompiled(Reason(Kind.FORWARD_AD))
    for grad in arguments.grad_tensors:
        if grad is not None and is_legacy_batchedtensor(grad):
            raise NotCompiled(Reason(Kind.BATCHED))


def reason_for(error: Exception, place: str) -> Reason:
    if isinstance(error, NotCompiled):
        return error.reason
    return Reason.of_error(error, place)


class Line(NamedTuple):
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"


def user_frame() -> tuple[int, Line]:
    """
    Finds the innermost frame outside torch. Returns the stacklevel with which the
    caller can warn at that frame, and its line.
    """
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH):
        level, frame = level + 1, frame.f_back
    return level, Line(frame.f_code.co_filename, frame.f_lineno)


def report(reasons: Sequence[Reason], line: tuple[str, int]) -> None:
    """Counts, logs and warns. Called once for each backward that fell back."""
    counters["compiled_autograd"]["fallbacks"] += 1
    for reason in dict.fromkeys(reasons):
        graph_break_log.debug("The backward at %s:%d fell back: %s", *line, reason)
        if reason not in _warned:
            _warned.add(reason)
            warnings.warn(
                f"Compiled autograd ran a backward, or a part of it, eagerly: {reason}",
                stacklevel=user_frame()[0],
            )
