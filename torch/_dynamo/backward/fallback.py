"""
Says why a backward is not compiled.

Note [Fallback in a compiled backward]
What can be done about a failure depends on how far the backward has come:

- Until the engine has finished its capture, the autograd graph can be run eagerly
  instead. The exception is the time in which the engine has swapped a node's saved
  tensors for fake ones. Run.intact tells these apart.
- After that, the engine has released the saved tensors. A graph that does not compile is
  run as the Python that it is. See tracing.py.

Either way, no part of the backward has run twice. The warning comes once the backward
has finished, as an error in the user's own code also fails a capture or a compile.
"""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch._logging import getArtifactLogger
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode

from ..utils import counters


graph_break_log = getArtifactLogger(__name__, "graph_breaks")

_TORCH = os.path.dirname(torch.__file__) + os.sep
_warned: set[str] = set()


class NotCompiled(RuntimeError):
    """Raised to the user only under fallback=False."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"Compiled autograd cannot compile this backward, and fallback=False: {self.cause}"


def reset() -> None:
    _warned.clear()


def check_modes(create_graph: bool, grads: Sequence[Any]) -> None:
    """The engine would capture each of these, and then not give eager's result."""
    if torch._C._are_functorch_transforms_active():
        raise NotCompiled("it is inside a torch.func transform")
    if create_graph:
        raise NotCompiled("it has create_graph=True")
    if torch.is_anomaly_enabled():
        raise NotCompiled("anomaly detection is on")
    if torch._C._len_torch_dispatch_stack():
        mode = type(_get_current_dispatch_mode()).__name__
        raise NotCompiled(f"it is inside the dispatch mode {mode}")
    if forward_ad._current_level >= 0:
        raise NotCompiled("it is inside a level of forward-mode AD")
    for grad in grads:
        if grad is not None and is_legacy_batchedtensor(grad):
            raise NotCompiled("its gradients are batched, as with vectorize=True")


def describe(error: BaseException) -> str:
    if isinstance(error, NotCompiled):
        return error.cause
    # The rest is a C++ stack, or advice on how to debug or turn off the compiler.
    tail = r"\n\n|\n *Hint:|Exception raised from|You can turn off"
    text = " ".join(re.split(tail, str(error))[0].split())
    # A fake op's arguments would hide its error.
    text = re.sub(
        r"Explanation: Dynamo failed to run FX node.*?\): got", "and got", text
    )
    return f"{type(error).__name__}: {text}"


def user_frame() -> tuple[int, str]:
    """The caller's stacklevel for the innermost frame outside torch, and its line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH):
        level, frame = level + 1, frame.f_back
    return level, f"{frame.f_code.co_filename}:{frame.f_lineno}"


def report(causes: Sequence[str]) -> None:
    """Called once for each backward that was not compiled in full."""
    counters["compiled_autograd"]["fallbacks"] += 1
    level, line = user_frame()
    for cause in dict.fromkeys(causes):
        graph_break_log.debug("The backward at %s fell back: %s", line, cause)
        # Numbers, and details on a second line, do not make it another cause.
        key = re.sub(r"0x\w+|-?\d[\d.e-]*|\n.*", "", cause)
        if key not in _warned:
            _warned.add(key)
            warnings.warn(
                f"Compiled autograd ran a backward, or a part of it, eagerly: {cause}",
                stacklevel=level,
            )
