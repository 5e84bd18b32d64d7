"""
Keeps as_strided with an explicit storage offset right under functionalization.

A write replaces the value of a tensor by the result of a functional op, which is dense
and starts at offset 0. If the tensor was not, as a graph input may be, an explicit offset
then points at other elements than in eager.
"""

from typing import Any

import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import (
    _has_absolute_offset,
    current_value,
    get_base,
)
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq
from torch.utils.weak import WeakIdKeyDictionary

from .fake_tensor import UnsupportedMutationAliasingException


class ExplicitOffsets:
    """The storages that have such a view, of a base whose layout a write can change."""

    def __init__(self) -> None:
        # For each base, the layout of its value when as_strided was first called.
        self._layouts = WeakIdKeyDictionary()

    def rebase(self, t: Tensor, size: Any, stride: Any, offset: Any) -> Any:
        """The offset that means in the current value of t what `offset` does in eager."""
        base = _base_of(t)
        is_dense = is_non_overlapping_and_dense_or_false(base)
        if is_dense and guard_or_false(base.storage_offset() == 0):
            return offset
        layout = _layout(current_value(base))
        self._layouts.setdefault(base, layout)
        if guard_or_false(sym_eq(layout, _layout(base))):
            return offset
        first = offset - base.storage_offset()
        last = first + sum((n - 1) * s for n, s in zip(size, stride))
        if not (
            is_dense
            and guard_or_false(sym_eq(layout[1:], base.stride()))
            and guard_or_false((first >= 0) & (last < base.numel()))
        ):
            raise _unsupported()
        return first + layout[0]

    def check(self, args: Any) -> None:
        """Raises for an argument that would be rebuilt from a base that has moved."""
        for t in pytree.tree_leaves(args) if self._layouts else ():
            if isinstance(t, Tensor) and _has_absolute_offset(t):
                base = _base_of(t)
                if base in self._layouts:
                    layouts = _layout(current_value(base)), self._layouts[base]
                    if not guard_or_false(sym_eq(*layouts)):
                        raise _unsupported()


def _base_of(t: Tensor) -> Tensor:
    base = get_base(t)
    return t if base is None else base


def _layout(t: Tensor) -> tuple[Any, ...]:
    return t.storage_offset(), *t.stride()


def _unsupported() -> Exception:
    return UnsupportedMutationAliasingException(
        "Cannot compile as_strided with an explicit storage offset on a tensor that is "
        "a part of a larger one, and is also written to. Use slicing in place of "
        "as_strided, or pass the larger tensor."
    )
