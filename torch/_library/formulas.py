"""
Implements register_autograd and register_jvp for an op that is not a custom_op.

The backward and the jvp are registered by separate calls, in either order, but an op
has only one autograd kernel. So each call registers a new kernel with its own function
and the one that was registered earlier. The dispatcher uses the newest kernel, and goes
back to the previous one if the newest one's Library is destroyed.
"""

import dataclasses
import warnings
from typing import Any

import torch
from torch._ops import OpOverload

from .autograd import Info, InfoProtocol, make_autograd_impl
from .custom_ops import _maybe_get_opdef
from .simple_registry import singleton
from .utils import parse_namespace, RegistrationHandle


def register(op: OpOverload, lib: "torch.library.Library", **fields: Any) -> None:
    """Registers an autograd kernel in `lib`, with these fields of Info replaced."""
    live = singleton.find(op.name()).formulas
    previous = next(reversed(live.values()), Info(None, None))
    info = dataclasses.replace(previous, **fields)
    kernel = make_autograd_impl(op, info)
    with warnings.catch_warnings():
        if live:
            # Silence the dispatcher's warning that a kernel is overridden.
            warnings.filterwarnings("ignore", "Warning only once for all operators")
        lib.impl(parse_namespace(op.name())[1], kernel, "Autograd", with_keyset=True)
    live[kernel] = info
    lib._registration_handles.append(RegistrationHandle(lambda: live.pop(kernel)))


def find(op: OpOverload) -> InfoProtocol | None:
    """
    Returns the op's registered backward and jvp, or None if its autograd kernel is not
    from make_autograd_impl.
    """
    live = singleton.find(op.name()).formulas
    return _maybe_get_opdef(op) or next(reversed(live.values()), None)
