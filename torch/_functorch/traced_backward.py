"""
Runs the backward that Dynamo has traced of an autograd.Function, with grad mode on.

That is the mode under create_graph=True, and under every reverse-mode transform of torch.func.
Dynamo's graph turns grad mode off, so its term would be missing from a second derivative.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter


class _InAnyGradMode(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._C._set_grad_enabled:
            return None
        return super().call_function(target, args, kwargs)


# An op, so that a compiled graph raises when its backward runs, and not when it is traced.
@torch.library.custom_op("traced_backward::refuse", mutates_args=())
def _refuse(grad: Tensor, operand: Tensor) -> Tensor:
    raise RuntimeError(
        "Cannot differentiate the backward of an autograd.Function that torch.compile has "
        "traced, because it is once_differentiable, uses grad mode or applies another "
        "Function. Call it from a function that has @torch.compiler.disable."
    )


_refuse.register_fake(lambda grad, operand: torch.empty_like(operand))


class _NotDifferentiable(torch.autograd.Function):
    """Has an edge to each operand, or the engine could skip it and not raise."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *operands: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        grad, pairs = grads[0].detach(), zip(ctx.saved_tensors, ctx.needs_input_grad)
        return tuple(_refuse(grad, x.detach()) if need else None for x, need in pairs)


def run_with_grad(backward: GraphModule, uses_grad_mode: bool, *args: Any) -> Any:
    """See Note [Backward functions that depend on grad mode]"""
    if not uses_grad_mode:
        return _InAnyGradMode(backward).run(*args)
    operands = [x for x in args if isinstance(x, Tensor)]
    with torch.no_grad():
        results = _InAnyGradMode(backward).run(*args)
    return tuple(
        _NotDifferentiable.apply(x, *operands) if isinstance(x, Tensor) else x
        for x in results
    )
