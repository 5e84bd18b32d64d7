"""
Finds the arguments of a mutating op that share memory.

Note [Aliased arguments of a mutating op]
The functional form of a mutating op runs the op on clones. If two arguments overlap and
one is mutated, the op sees its own writes through the other, so they must be rebuilt as
views of one clone. auto_functionalized_v2 does that for the mutated views of one base.
This module extends it to read-only arguments, and to aliases that autograd does not
record as views, which come from detach() and from unpacking a saved tensor.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.types import IntLikeType


@dataclass
class Argument:
    name: str
    index: int | None  # its position, if the argument is a list
    tensor: Tensor
    mutated: bool
    base: Tensor  # the tensor of which it is rebuilt as a view


def find_aliased_args(
    op: torch._ops.OpOverload, kwargs: dict[str, Any]
) -> list[Argument]:
    """
    Returns the arguments that must be rebuilt as views of one clone, each with `base`
    set to the tensor to clone. Raises if they have no common base.
    """
    by_storage: dict[int, list[Argument]] = defaultdict(list)
    for arg in _tensor_args(op, kwargs):
        # A functional tensor's storage is that of the tensor that it wraps.
        inner = getattr(arg.tensor, "elem", arg.tensor)
        if inner.layout == torch.strided and torch._is_functional_tensor(inner):
            by_storage[inner.untyped_storage()._cdata].append(arg)

    aliased = []
    for group in by_storage.values():
        mutated = [arg for arg in group if arg.mutated]
        if not any(_interfere(a, b) for a in mutated for b in group if a is not b):
            continue
        group = [
            arg
            for arg in group
            if arg.mutated or any(may_overlap(arg.tensor, m.tensor) for m in mutated)
        ]
        bases = [arg.base for arg in group]
        common = next((b for b in bases if all(_covers(b, arg) for arg in group)), None)
        if common is None:
            names = " and ".join(dict.fromkeys(repr(arg.name) for arg in group))
            raise RuntimeError(
                f"Cannot compile this call of {op}: it mutates an argument, and {names} "
                "may overlap in memory without being views of one tensor of one dtype. "
                "Pass views of one tensor, or clone an argument."
            )
        for arg in group:
            arg.base = common
        aliased += group
    return aliased


def _tensor_args(
    op: torch._ops.OpOverload, kwargs: dict[str, Any]
) -> Iterator[Argument]:
    from .auto_functionalize import get_base  # which imports this module

    for info in op._schema.arguments:
        value = kwargs[info.name]
        mutated = info.alias_info is not None and info.alias_info.is_write
        items = (
            enumerate(value) if isinstance(value, (list, tuple)) else [(None, value)]
        )
        for index, tensor in items:
            if isinstance(tensor, Tensor):
                base = get_base(tensor)
                base = tensor if base is None else base
                yield Argument(info.name, index, tensor, mutated, base)


def _interfere(mutated: Argument, other: Argument) -> bool:
    if other.mutated and other.base is not mutated.base:
        # Each base is written back in full, which would overwrite the other's update.
        return may_overlap(mutated.base, other.base)
    return may_overlap(mutated.tensor, other.tensor)


def holds(condition: Any) -> bool:
    # Deferred because symbolic_shapes imports sympy, which `import torch` must not.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def storage_extent(t: Tensor) -> tuple[IntLikeType, IntLikeType]:
    """Returns the range of bytes [start, end) that a tensor spans in its storage."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(t.size(), t.stride()))
    start = t.storage_offset() * t.element_size()
    return start, start + span * t.element_size()


def may_overlap(a: Tensor, b: Tensor) -> bool:
    from .auto_functionalize import current_value  # which imports this module

    a, b = current_value(a), current_value(b)
    (a_start, a_end), (b_start, b_end) = storage_extent(a), storage_extent(b)
    if holds(a.numel() * b.numel() == 0):
        return False
    if holds(a_end <= b_start) or holds(b_end <= a_start):
        return False
    return a.dtype != b.dtype or not any(_interleave(a, b, row) for row in a.stride())


def _interleave(a: Tensor, b: Tensor, row: IntLikeType) -> bool:
    """
    Whether a and b occupy disjoint columns when their storage is viewed as a matrix
    with rows of length `row`.
    """
    if not holds(row > 1):
        return False
    a_width, b_width = (
        1
        + sum(
            (n - 1) * s for n, s in zip(t.size(), t.stride()) if not holds(s % row == 0)
        )
        for t in (a, b)
    )
    gap = (b.storage_offset() - a.storage_offset()) % row
    return holds(a_width <= gap) and holds(gap + b_width <= row)


def _covers(base: Tensor, arg: Argument) -> bool:
    from .auto_functionalize import current_value, is_alias  # which imports this module

    if base.dtype != arg.tensor.dtype:
        return False
    if base is arg.base:
        return True
    base, own_base, tensor = map(current_value, (base, arg.base, arg.tensor))
    if base.dim() == own_base.dim() and is_alias(base, own_base):
        return True
    (start, end), (arg_start, arg_end) = storage_extent(base), storage_extent(tensor)
    return (
        is_non_overlapping_and_dense_or_false(base)
        and holds(start <= arg_start)
        and holds(arg_end <= end)
    )
