"""Finds the symbols that a graph may guard on although they are not inputs of it."""

from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def unlifted_symints(inputs: Sequence[object]) -> list[torch.SymInt]:
    """
    Returns the symbols that occur in an input tensor's sizes, strides or offset, but
    are not SymInt inputs themselves. Dynamo lifts each symbol to an input, except for
    the list of tensors that a compiled autograd graph takes.
    """
    found = {}
    for x in inputs:
        if (
            isinstance(x, torch.Tensor)
            and x._has_symbolic_sizes_strides
            and x.layout == torch.strided
            and not is_traceable_wrapper_subclass(x)
        ):
            for size in (*x.shape, *x.stride(), x.storage_offset()):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    found[size.node.expr] = size
    for x in inputs:
        if isinstance(x, torch.SymInt):
            found.pop(x.node.expr, None)
    return list(found.values())
