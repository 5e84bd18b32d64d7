"""
Describes the custom ops in a graph, for the compile cache keys.

The code of a graph contains only an op's name. For PyTorch's own ops that is enough,
because every key includes a hash of PyTorch's source. Any other op may be redefined
under the same name.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._library.simple_registry import singleton
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node


# A PyTorch op whose namespace is missing here counts as custom. That only costs time.
_TORCH_NAMESPACES = {
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "_native",
    "_quantized",
    "aten",
    "c10d",
    "c10d_functional",
    "coor",
    "debugprims",
    "device_mesh",
    "export",
    "flex_gemm",
    "flex_lib",
    "fsdp",
    "inductor",
    "inductor_prims",
    "mempool",
    "mkl",
    "mkldnn",
    "onednn",
    "prim",
    "prims",
    "profiler",
    "quantized",
    "quantized_decomposed",
    "rngprims",
    "streams",
    "symm_mem",
}


def is_custom(op: OpOverload) -> bool:
    if op.namespace == "aten":
        return op.name() in torch.library._defs
    return op.namespace not in _TORCH_NAMESPACES


def nodes_of(gm: torch.nn.Module) -> Iterator[Node]:
    """Yields the nodes of `gm` and of all its subgraphs."""
    for module in gm.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def custom_ops_of(node: Node) -> list[OpOverload]:
    """
    Returns the custom ops that a node may call, as its target or as an argument of a
    HOP such as auto_functionalized.
    """
    found = []
    is_hop = isinstance(node.target, HigherOrderOperator)
    for op in node.args if is_hop else (node.target,):
        if isinstance(op, OpOverloadPacket):
            found += [getattr(op, overload) for overload in op.overloads()]
        elif isinstance(op, OpOverload):
            found.append(op)
    return [op for op in found if is_custom(op)]


def results_of(node: Node) -> list[Any]:
    return pytree.tree_leaves(node.meta.get("example_value", node.meta.get("val")))


def custom_op_details(gm: GraphModule) -> list[object]:
    """
    Returns what the compiler knows about each call of a custom op. The fake kernel is
    represented by its outputs, which also reflect a change to anything that it calls or
    reads. The real kernel is left out, since compiled code looks it up at run time.
    """
    details: list[object] = []
    for node in nodes_of(gm):
        if ops := custom_ops_of(node):
            results = [_describe_result(x) for x in results_of(node)]
            details.append(([_describe_op(op) for op in ops], results))
    return details


def _describe_op(op: OpOverload) -> object:
    entry = singleton.find(op.name())
    registered = str(entry.effect.effect), str(entry.accumulating_form)
    return str(op._schema), sorted(map(str, op.tags)), registered


def _describe_result(value: object) -> object:
    if isinstance(value, torch.Tensor):
        kind = value.dtype, value.device.type, value.layout, value.requires_grad
        if value.layout != torch.strided:
            return str(kind), *value.shape
        bits = value.is_conj(), value.is_neg()
        return str(kind), bits, *value.shape, *value.stride(), value.storage_offset()
    # FxGraphCachePickler reduces a SymInt to a form that is stable across processes.
    if isinstance(value, (torch.SymInt, int, float, complex)):
        return value
    if isinstance(value, (torch.SymFloat, torch.SymBool)):
        return str(value)
    return type(value).__name__
