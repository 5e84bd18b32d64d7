"""
Handles a backward that mutates a tensor which the forward returns.

The joint function returns its functional tensors after the backward has been traced. By
then such an output holds its mutated value, and so depends on the tangents. The forward
has to return the value from before the mutation, and the backward has to write into
that same tensor, because the caller holds it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import (
    _proxy_tensor_disable_update_tensor_tracker,
)
from torch.utils._pytree import tree_map

from .functional_utils import from_fun


def _storage(t: FunctionalTensor) -> int:
    return t.elem.untyped_storage()._cdata


def _version(t: FunctionalTensor) -> int:
    return torch._functionalize_mutation_counter(t.elem)  # type: ignore[attr-defined]


def _base(t: torch.Tensor) -> torch.Tensor:
    return t if t._base is None else t._base


def _is_plain(t: Any) -> bool:
    return isinstance(t, FunctionalTensor) and t.layout == torch.strided


class ForwardOutputs:
    """The outputs of a joint function, as they were when its forward ended."""

    def __init__(self) -> None:
        # For each output: itself, its version, its value, and the value of its base.
        self._records: list[tuple[FunctionalTensor, int, Any, Any]] = []

    def record(self, outs: Sequence[Any]) -> None:
        self._records = [
            (out, _version(out), from_fun(out), from_fun(_base(out)))
            for out in filter(_is_plain, outs)
        ]

    def were_mutated(self) -> bool:
        return any(_version(out) != version for out, version, _, _ in self._records)

    def restore(self, outs: Sequence[Any], primals: Sequence[Any]) -> Any:
        """
        Emits a copy_ for each output that the backward mutated. Returns `outs` with the
        values that they had at the end of the forward.
        """
        # The mutations of inputs are emitted elsewhere.
        written = {_storage(primal) for primal in filter(_is_plain, primals)}
        old_values = {}
        for out, version, value, base_value in self._records:
            if _version(out) == version:
                continue
            old_values[id(out)] = value
            if _storage(out) not in written:
                written.add(_storage(out))
                new_value: Any = from_fun(_base(out))
                with torch.no_grad(), _proxy_tensor_disable_update_tensor_tracker():
                    base_value.copy_(new_value)
        return tree_map(lambda out: old_values.get(id(out), out), outs)
