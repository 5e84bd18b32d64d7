"""Warns when a custom op mutates a tensor and autograd will ignore the write."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from . import tangents, utils


class UnseenWrites:
    """Warns once for each argument. It does not raise, as programs rely on this."""

    def __init__(self, op: OpOverload) -> None:
        self._op = op
        arguments = enumerate(op._schema.arguments)
        self._unwarned = tuple((i, arg.name) for i, arg in arguments if arg.is_write)

    def check(
        self, args: Sequence[Any], kwargs: dict[str, Any], has_tangent: bool
    ) -> None:
        for index, name in self._unwarned:
            value = args[index] if index < len(args) else kwargs.get(name)
            for tensor in value if isinstance(value, (list, tuple)) else (value,):
                if tensor is None:
                    continue
                if tensor.requires_grad and torch.is_grad_enabled():
                    self._warn(name, "requires grad")
                    break
                if has_tangent and tangents.has_tangent(tensor):
                    self._warn(name, "has a tangent")
                    break

    def _warn(self, name: str, reason: str) -> None:
        remedy = "give it a formula with register_autograd"
        if not utils.is_inplace(self._op):
            remedy = f"tag the op with torch.Tag.inplace and {remedy}"
        warnings.warn(
            f"{self._op} writes to its argument '{name}', which {reason}. Autograd does "
            f"not see the write, so derivatives will be as if it had not happened. To "
            f"differentiate it, {remedy}. If that is not wanted, pass {name}.detach().",
            stacklevel=4,
        )
        self._unwarned = tuple(arg for arg in self._unwarned if arg[1] != name)
