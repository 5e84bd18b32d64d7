"""Forward-mode AD for custom ops: finds the tangents of a call, and runs its jvp."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from .transforms import apply_at_this_level, GradModes


@functools.cache
def _probe() -> Any:
    # Not at module level, since torch.autograd.function imports this module.
    class Probe(torch.autograd.function._SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, found: list[Any], *values: Any) -> tuple[()]:
            ctx.found = found
            ctx.set_materialize_grads(False)
            return ()

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> tuple[()]:
            ctx.found.extend(t for t in tangents if t is not None)
            return ()

    return Probe


def has_tangent(values: Any) -> bool:
    """Whether any tensor in the pytree has a tangent at the current level."""
    # Not unpack_dual: it dispatches a view op, which modes would see, and which some
    # layouts do not support.
    found: list[torch.Tensor] = []
    apply_at_this_level(_probe(), found, *pytree.tree_leaves(values))
    return bool(found)


def check_arguments(op: OpOverload, args: Sequence[Any]) -> None:
    """
    Raises for a tangent in a list that contains None. An autograd.Function does not
    look into such a list, and would silently drop the tangent.
    """
    for info, arg in zip(op._schema.arguments, args):
        if isinstance(arg, list) and any(t is None for t in arg) and has_tangent(arg):
            raise NotImplementedError(
                f"Trying to use forward AD with {op}, but its argument '{info.name}' is "
                f"a list that holds None, which is not differentiable. Detach its tensors."
            )


def no_formula(op: OpOverload) -> NotImplementedError:
    return NotImplementedError(
        f"Trying to use forward AD with {op} but no forward-mode formula was registered. "
        f"Please use register_jvp to add one, or detach the inputs if the result is "
        f"meant to be a constant."
    )


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _primal(tensor: torch.Tensor) -> torch.Tensor:
    return torch._unpack_dual(tensor, 0)[0] if has_tangent(tensor) else tensor


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def find_differentiable(ctx: Any, result: Any) -> list[Any]:
    """Returns the results of a call, with None for each one that gets no tangent."""
    marked = {id(t) for t in ctx.non_differentiable or ()}

    def keep(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if is_inexact(value) and id(value) not in marked else None
        if isinstance(value, list) and all(isinstance(t, torch.Tensor) for t in value):
            return [keep(t) for t in value]
        return None

    return [keep(r) for r in (result if isinstance(result, tuple) else (result,))]


@dataclass
class JvpCall:
    """The state that one call's forward passes to its jvp, which runs right after."""

    op: OpOverload
    formula: Callable[..., Any] | None
    grad_modes: GradModes | None
    differentiable: list[Any]
    # Whether the op mutated its first argument, and that argument had a tangent.
    overwrites_tangent: bool

    def __call__(self, ctx: Any, tangents: list[Any]) -> tuple[Any, ...]:
        if self.formula is None:
            if any(t is not None for t in pytree.tree_leaves(self.differentiable)):
                raise no_formula(self.op)
            return self._match(None)

        # See Note [Custom ops under function transforms]
        modes = self.grad_modes
        with contextlib.nullcontext() if modes is None else modes.restored():
            # Forward-mode AD is enabled again, so the user's jvp must get the primals
            # of the saved tensors, and not this level's dual tensors.
            if modes is not None and ctx.saved_for_forward:
                saved = ctx.saved_for_forward
                ctx.saved_for_forward = pytree.tree_map_only(
                    torch.Tensor, _primal, saved
                )
            if not self.overwrites_tangent:
                return self._run(self.formula, ctx, tangents)

            # Views share this tangent, so it has to be updated in place. The user's jvp
            # gets a copy, which it may write to, or which a backward may save.
            target = tangents[0]
            copies = pytree.tree_map(
                lambda t: t.clone() if t is target else t, tangents
            )
            (new,) = self._run(self.formula, ctx, copies)
            if new is None:
                return (None,)
            # autograd.Function checks that the version has changed, and copy_ does not
            # bump it on a batched tensor.
            torch.autograd.graph.increment_version(target)
            return (target.copy_(new),)

    def _run(
        self, formula: Callable[..., Any], ctx: Any, tangents: list[Any]
    ) -> tuple[Any, ...]:
        try:
            results = formula(ctx, *tangents)
        except RuntimeError as e:
            # functorch's error for being re-entered does not name the cause.
            if self.grad_modes is not None:
                e.add_note(
                    f"Raised by the jvp of {self.op}. Under torch.func it runs inside the "
                    f"dispatcher, where it cannot call a transform or an autograd.Function."
                )
            raise
        results = self._match(results if isinstance(results, tuple) else (results,))
        results = pytree.tree_map_only(torch.Tensor, _primal, results)
        if self.op._schema._is_view_op():
            return results

        # A later write to a result also writes to its tangent, so clone any tangent
        # that aliases another.
        taken = {id(_base(t)) for t in pytree.tree_leaves(tangents) if t is not None}

        def own(tangent: torch.Tensor) -> torch.Tensor:
            if id(_base(tangent)) in taken:
                return tangent.clone()
            taken.add(id(_base(tangent)))
            return tangent

        return pytree.tree_map_only(torch.Tensor, own, results)

    def _match(self, results: Sequence[Any] | None) -> tuple[Any, ...]:
        """Gives the tangents the structure of the results. None stands for zeros."""

        def match(tangent: Any, wanted: Any) -> Any:
            if wanted is None:
                return None
            if isinstance(wanted, torch.Tensor):
                if tangent is None:
                    return torch.zeros_like(wanted)
                if isinstance(tangent, torch.Tensor):
                    return tangent
                expected = "a Tensor or None"
            elif tangent is None:
                return [match(None, w) for w in wanted]
            elif isinstance(tangent, (list, tuple)) and len(tangent) == len(wanted):
                return [match(t, w) for t, w in zip(tangent, wanted)]
            else:
                expected = f"{len(wanted)} tangents, one for each result"
            is_sequence = isinstance(tangent, (list, tuple))
            actual = (
                f"{len(tangent)} tangents" if is_sequence else type(tangent).__name__
            )
            raise RuntimeError(
                f"The forward-mode formula for {self.op} returned {actual}, where it "
                f"should return {expected}."
            )

        return tuple(match(results, self.differentiable))
