"""
Keeps a derivative formula out of a segment if one of its kernels cannot be traced.

FakeTensorMode learns the results of an op that has no meta kernel by running the real
one, on zeros. The backward of a cuDNN RNN or of a CTC loss is not meant for that, as it
trusts a workspace or lengths that its forward has left. Such a formula is a step. So
is one that fails on a symbolic size, as some C++ code does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._guards import active_fake_mode, TracingContext
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils._pytree import tree_leaves

from ..reasons import Kind, Reason
from .dynamo import current_request, NotTraced


def call_formula(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    request = current_request()
    is_traced = request is not None and request.may_stop and request.run.policy.screens
    mode = active_fake_mode() if is_traced else None
    if request is None or mode is None:
        return fn(*args, **kwargs)
    was_allowed = mode.allow_fallback_kernels
    try:
        mode.allow_fallback_kernels = False
        return fn(*args, **kwargs)
    except UnsupportedOperatorException as e:
        reason = Reason(Kind.NO_META_KERNEL, str(e.func))
    except RuntimeError as e:
        if type(e) is not RuntimeError or not any(map(_is_symbolic, tree_leaves(args))):
            raise
        reason = Reason(Kind.SYMBOLIC_SIZES)
    finally:
        mode.allow_fallback_kernels = was_allowed
    raise NotTraced(reason, request.graph.node_in(TracingContext.extract_stack()))


def _is_symbolic(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value._has_symbolic_sizes_strides  # type: ignore[attr-defined]
    return isinstance(value, torch.SymInt)
