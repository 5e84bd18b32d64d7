"""
Calls ATen's own kernels with the strides that their inputs were traced with.

Note [The strides of a fallback kernel]
A kernel that users call takes any strides. One that only a derivative formula calls may
rely on the strides that the formula gives it, and silently misread other ones. It may
want a contiguous tensor, or the transposed one that its forward returned. Nothing in an
op's schema says which, but the strides that it gets in eager are always right.

With config.fallback_keeps_strides, a kernel gets those. They are recorded before any
pass can change them. A node that is annotated with keep_strides=False is left to the
usual layout constraints. That is for an op whose inputs come from compiled code, and so
may not have eager's strides even when they are traced.

The meta functions of these kernels are mostly written for contiguous inputs, and may be
wrong about the strides of a result for others. Such a result is copied into the layout
that was traced, where it would otherwise fail an assertion.
"""

from collections.abc import Sequence
from typing import Any, TYPE_CHECKING

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from . import ir
from .virtualized import V


if TYPE_CHECKING:
    from .codegen.wrapper import PythonWrapperCodegen


def record(gm: GraphModule) -> None:
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if _keeps_strides(node):
                inputs = dict(zip(_names(node), node.args), **node.kwargs)
                node.meta["traced_inputs"] = torch.fx.map_arg(
                    inputs, lambda source: source.meta.get("val")
                )


def is_recorded(node: Node | None, op: object) -> bool:
    return node is not None and node.target is op and "traced_inputs" in node.meta


def restore(
    node: Node, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Goes by name, since a lowering that falls back may have moved the arguments."""
    traced = node.meta["traced_inputs"]
    return (
        [_like(arg, traced.get(name)) for name, arg in zip(_names(node), args)],
        {name: _like(arg, traced.get(name)) for name, arg in kwargs.items()},
    )


def codegen_result(result: ir.ExternKernel, wrapper: "PythonWrapperCodegen") -> None:
    kernel = result.inputs[0] if isinstance(result, ir.MultiOutput) else result
    if (
        isinstance(kernel, ir.FallbackKernel)
        and is_recorded(kernel.fx_node, kernel.op_overload)
        and not kernel.get_inputs_that_alias_output()
        and not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
        and result.get_size()
    ):
        name, strides = result.get_name(), result.get_stride()
        code = wrapper.codegen_python_shape_tuple(strides)
        wrapper.add_import_once(f"from {with_strides.__module__} import with_strides")
        wrapper.writeline(f"{name} = with_strides({name}, {code})")


def with_strides(x: torch.Tensor | None, strides: tuple[int, ...]) -> Any:
    if x is None or x.stride() == strides:
        return x
    if all(n < 2 or a == b for n, a, b in zip(x.shape, x.stride(), strides)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _keeps_strides(node: Node) -> bool:
    op = node.target
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not op._schema.is_mutable
        and node.meta.get("custom", {}).get("keep_strides", True)
    )


def _names(node: Any) -> list[str]:
    return [argument.name for argument in node.target._schema.arguments]


def _like(arg: Any, traced: Any) -> Any:
    if isinstance(arg, (list, tuple)) and isinstance(traced, (list, tuple)):
        return type(arg)(map(_like, arg, traced)) if len(arg) == len(traced) else arg
    if (
        isinstance(arg, ir.TensorBox)
        and isinstance(traced, torch.Tensor)
        and traced.layout == torch.strided
        and traced.dim() == len(arg.get_size()) > 0
        # Inductor cannot copy a complex tensor, and so never restrides one.
        and not traced.is_complex()
        and not has_free_unbacked_symbols(traced)
    ):
        return ir.ExternKernel.require_exact_strides(arg, traced.stride())
    return arg
