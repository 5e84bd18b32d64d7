"""opcheck helpers for ops with a jvp, and for inplace ops with a backward or a jvp."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._library import formulas, utils
from torch._library.tangents import is_inexact
from torch._ops import OpOverload
from torch.autograd import forward_ad


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def has_jvp(op: OpOverload) -> bool:
    info = formulas.find(op)
    return info is not None and info._jvp_fn is not None


def with_writable_target(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """
    Clones the first argument of a differentiable inplace op. opcheck's inputs are
    leaves, and such an op raises for a leaf that requires grad.
    """
    info = formulas.find(op) if utils.is_inplace(op) else None
    if info is None or not (info._backward_fn or info._jvp_fn):
        return args, kwargs
    if args:
        return (args[0].clone(), *args[1:]), kwargs
    name = op._schema.arguments[0].name
    return args, {**kwargs, name: kwargs[name].clone()}


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [t for t in pytree.tree_leaves(tree) if isinstance(t, torch.Tensor)]


def _direction(like: torch.Tensor) -> torch.Tensor:
    """
    Returns nonuniform values that depend only on the shape, without using the RNG.
    """
    steps = torch.arange(like.numel(), device=like.device).view(like.shape)
    values = (steps % 7 + 1) / 4
    return (values * (1 + 0.5j) if like.is_complex() else values).to(like.dtype)


def with_tangents(op: OpOverload, arguments: Arguments) -> Callable[..., Any]:
    """
    Returns a function that calls op on dual tensors, and returns a (primal, tangent)
    pair for each result. The inputs that require grad in `arguments` get a tangent. If
    none does, all floating point and complex inputs do.
    """
    wanted = [t.requires_grad for t in _tensors(arguments)]
    if not any(wanted):
        wanted = [is_inexact(t) for t in _tensors(arguments)]

    def call(*args: Any, **kwargs: Any) -> list[tuple[Any, ...]]:
        remaining = iter(wanted)

        def dual(t: torch.Tensor) -> torch.Tensor:
            return forward_ad.make_dual(t, _direction(t)) if next(remaining) else t

        with forward_ad.dual_level():
            args, kwargs = pytree.tree_map_only(torch.Tensor, dual, (args, kwargs))
            args, kwargs = with_writable_target(op, args, kwargs)
            results = _tensors(op(*args, **kwargs))
            return [tuple(forward_ad.unpack_dual(t)) for t in results]

    return call


def jvp_check(
    op: OpOverload, arguments: Arguments, rtol: float | None, atol: float | None
) -> None:
    """Runs the jvp, and checks that the backward, if there is one, is its transpose."""
    args, kwargs = arguments
    results = with_tangents(op, arguments)(*args, **kwargs)
    inputs = [t for t in _tensors(arguments) if t.requires_grad]
    results = [(y, dy) for y, dy in results if dy is not None and y.requires_grad]
    info = formulas.find(op)
    if not results or info is None or info._backward_fn is None:
        return

    outputs = [y for y, _ in results]
    cotangents = [_direction(y).flip(tuple(range(y.dim()))) for y in outputs]
    grads = torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
    # For the same Jacobian J, u . (J v) equals (J^T u) . v
    forward = [(u.conj() * dy).real for u, (_, dy) in zip(cotangents, results)]
    reverse = [(g.conj() * _direction(x)).real for g, x in zip(grads, inputs)]
    first, second = (
        torch.cat([t.detach().flatten().cpu().double() for t in terms])
        for terms in (forward, reverse)
    )

    if rtol is None or atol is None:
        rtol, atol = (
            max(torch.finfo(t.dtype).eps for t in forward + reverse) ** 0.5,
            0.0,
        )
    # The terms may cancel, so the error is measured against their size.
    tolerance = atol + rtol * max(first.abs().sum(), second.abs().sum())
    if (first.sum() - second.sum()).abs() > tolerance:
        raise AssertionError(
            f"{op.name()}: the forward-mode formula and the backward formula disagree. "
            f"One directional derivative is {first.sum():g} by the first, and "
            f"{second.sum():g} by the second. torch.autograd.gradcheck with "
            f"check_forward_ad=True tells which is wrong."
        )
