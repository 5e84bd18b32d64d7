"""
Autograd support for a custom op that is tagged torch.Tag.inplace.

ctx.mark_dirty does most of the work. This module adds what a built-in in-place op does
and an autograd.Function does not: it raises for an illegal write before the kernel
runs, and keeps a copy of the value that is overwritten.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree


def check_writable(op: OpOverload, target: torch.Tensor) -> None:
    """
    Makes the checks of C++'s check_inplace. An autograd.Function makes them only after
    its forward has overwritten the values.
    """
    is_view = target._is_view()
    modes = torch._C._autograd.CreationMeta
    if is_view and torch._C._autograd._get_creation_meta(target) != modes.DEFAULT:
        raise RuntimeError(
            f"{op}: its first argument is a view and is being modified inplace. Autograd "
            f"forbids that for a view that was made in no_grad or inference mode, inside "
            f"a custom Function, or by a function that returns several views. Clone it."
        )
    base = target if target._base is None else target._base
    if target.requires_grad and base.is_leaf:
        raise RuntimeError(
            f"{op}: {'a view of ' if is_view else ''}a leaf Variable that requires grad "
            f"is being used in an in-place operation."
        )


def bump_version_unless_op_does(op: OpOverload, target: torch.Tensor) -> None:
    """
    Bumps the version counter after a write that autograd does not record. Only a
    custom_op is sure to have an ADInplaceOrView kernel that does so itself.
    """
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView"):
        torch.autograd.graph.increment_version(target)


class Write:
    """
    The state of one in-place call that autograd records. It is created before the
    autograd.Function is applied, while autograd is still enabled.
    """

    def __init__(
        self,
        args: Sequence[Any],
        *,
        has_tangent: bool,
        has_setup_context: bool,
        copy_input: bool,
    ) -> None:
        self.target: torch.Tensor = args[0]
        self.has_tangent = has_tangent  # Whether the target had one before the write.
        self._grad_enabled = torch.is_grad_enabled()
        others = [
            t for t in pytree.tree_leaves(args[1:]) if isinstance(t, torch.Tensor)
        ]

        # setup_context runs after the write, but gets the inputs as they were before.
        # The copy keeps the old autograd history, which a second derivative needs.
        self.inputs = args
        if has_setup_context and (copy_input or any(t is self.target for t in others)):
            old = self.target.clone()
            self.inputs = pytree.tree_map(
                lambda t: old if t is self.target else t, args
            )
        self._versions = [
            (t, t._version)
            for t in others
            if t is not self.target and not t.is_inference()
        ]

    def run(self, ctx: Any, redispatch: Callable[[], Any]) -> torch.Tensor:
        # Functionalization reads the grad mode to learn whether autograd saw a write.
        key = torch._C._TorchDispatchModeKey.FUNCTIONAL
        with (
            contextlib.nullcontext()
            if torch._C._get_dispatch_mode(key) is None
            else torch.set_grad_enabled(self._grad_enabled)
        ):
            redispatch()
        # Under a transform, the redispatch returns another wrapper of the same tensor.
        ctx.mark_dirty(self.target)
        return self.target

    def note_saved(self, ctx: Any) -> None:
        saved = {id(t) for t in ctx.to_save or ()}
        self._versions = [(t, v) for t, v in self._versions if id(t) in saved]

    def finish(self, result: torch.Tensor) -> torch.Tensor:
        # Under no_grad, an autograd.Function returns a detached alias of a target that
        # requires grad. If the target had no tangent, only that alias got one.
        if result is not self.target and not self.has_tangent:
            self.target.copy_(result)
        # An input that aliases the target was saved after the write, so it would pass
        # the version check. Bump the version to make the backward raise, as it does for
        # a built-in op.
        if any(t._version != version for t, version in self._versions):
            torch.autograd.graph.increment_version(self.target)
        return self.target
