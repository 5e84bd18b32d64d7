"""Finds the symbols that a graph's guards may name, although it has no input for them."""

from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def unlifted_symints(inputs: Sequence[object]) -> list[torch.SymInt]:
    """
    The symbols that are in a tensor among the inputs, and are no input themselves. Dynamo
    makes an input of each symbol, except in the list of tensors that a compiled backward takes.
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
