"""
Makes sure that a backward function which is not linear never gets its gradient in parts.

Eager sums all the gradients for a node, and then calls it. A compiled forward and each of its
derivatives have their own copy of that node, so each copy is called with one part, and the
results are summed. That is the same only if the node is linear in its gradient. All built-in
formulas are, but one that clips the gradient is not.
"""

import enum
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from .refusal import is_wanted
from .replay import Replay


aten = torch.ops.aten


class _Value(enum.Enum):
    """How a value in the joint graph depends on the incoming gradients."""

    CONSTANT = enum.auto()
    # It does not, but it may be zero, which is linear too.
    ZERO = enum.auto()
    LINEAR = enum.auto()


# These read no values. The number is the position of the argument that they fill with.
_FILLS = {aten.full: 1, aten.full_like: 1, aten.scalar_tensor: 0}
_NOISE = aten.rand_like, aten.randn_like
_BLANKS = aten.empty_strided, aten.empty_permuted, aten.empty, aten._efficientzerotensor
_LINEAR = aten.neg, aten.clone, aten._conj_physical, aten.where
# Their formulas are linear, but test the gradient's sign on the way.
_LOOK_NONLINEAR = aten.xlogy, aten.special_xlog1py, aten.logcumsumexp


def _packet(op: Any) -> Any:
    return getattr(op, "overloadpacket", None)


def _of_argument(arg: Any, values: dict[Node, Any]) -> Any:
    if isinstance(arg, Node):
        return values[arg]
    is_neutral = arg == 0 or (isinstance(arg, float) and math.isnan(arg))
    return _Value.ZERO if is_neutral else _Value.CONSTANT


def _is_linear(node: Node, values: dict[Node, Any]) -> bool:
    """For a node with a linear operand, in a graph of core ATen ops."""
    op: Any = node.target
    result, packet = node.meta.get("val"), _packet(op)
    if isinstance(result, Tensor) and not (
        result.is_floating_point() or result.is_complex()
    ):
        return False
    args = [_of_argument(arg, values) for arg in node.args]
    if packet in (aten.add, aten.sub):
        return _Value.CONSTANT not in args[:2]
    if packet is aten.mul:
        return args.count(_Value.LINEAR) == 1
    if packet is aten.div:
        return args[1] is not _Value.LINEAR and not node.kwargs.get("rounding_mode")
    # There is no telling what a custom kernel does. It is taken to be a derivative.
    if getattr(op, "namespace", None) != "aten":
        return True
    return packet in _LINEAR or torch.Tag.pointwise not in op.tags


def _value_of(node: Node, values: dict[Node, Any], is_trusted: bool) -> _Value | Node:
    """For a node of the backward. A Node stands for the first one that is not linear."""
    packet = _packet(node.target)
    if packet in _FILLS:
        return _of_argument(node.args[_FILLS[packet]], values)
    if packet in _BLANKS:
        return _Value.ZERO
    if packet in _NOISE or isinstance(node.meta.get("val"), torch.SymInt):
        return _Value.CONSTANT
    operands = [values[operand] for operand in node.all_input_nodes]
    if cause := next((value for value in operands if isinstance(value, Node)), None):
        return cause
    if _Value.LINEAR not in operands:
        return _Value.ZERO if _Value.ZERO in operands else _Value.CONSTANT
    return _Value.LINEAR if is_trusted or _is_linear(node, values) else node


def why_not_linear(replay: Replay, inputs: Sequence[Any]) -> str:
    """Says what the backward does with its gradient, or nothing if that is linear."""
    graph = replay.joint_graph(inputs, core_aten_decompositions())
    values: dict[Node, Any] = dict.fromkeys(graph.nodes, _Value.CONSTANT)
    trusted = set()
    for node in graph.nodes:
        meta = node.meta
        if node.op == "placeholder" and meta["desc"].is_tangent():
            values[node] = _Value.LINEAR
        elif meta.get("partitioner_tag") == "is_forward":
            if _packet(meta.get("original_aten")) in _LOOK_NONLINEAR:
                trusted.add(meta["seq_nr"])
        elif node.op == "call_function":
            values[node] = _value_of(node, values, meta.get("seq_nr") in trusted)
    output = graph.output_node()
    for node, desc in zip(tree_leaves(output.args), output.meta["desc"]):
        if node is not None and desc.is_grad():
            if isinstance(cause := values[node], Node):
                return f"calls {cause.meta.get('original_aten', cause.target)} on it"
            if cause is _Value.CONSTANT:
                return "ignores it"
    return ""


class _OnlyCopy(torch.autograd.Function):
    """Stands before a derivative's copy of the nodes. Raises if another will run too."""

    @staticmethod
    def forward(ctx: Any, copies: Any, reason: str, *grads: Any) -> Any:
        ctx.copies, ctx.reason = copies, reason
        ctx.set_materialize_grads(False)
        copies.add(ctx)
        results = tuple(x if x is None else x.clone() for x in grads)
        pairs = zip(results, ctx.needs_input_grad[2:])
        ctx.mark_non_differentiable(*(x for x, y in pairs if x is not None and not y))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        # With grad mode on, this backward makes one more copy.
        if torch.is_grad_enabled() or sum(map(is_wanted, ctx.copies)) > 1:
            raise RuntimeError(
                f"A backward function or a hook in a compiled graph is not linear in its "
                f"gradient: it {ctx.reason}. A second derivative would call it with that "
                f"gradient in parts. Apply it outside the graph, as with "
                f"torch.compiler.disable."
            )
        return None, None, *grads


def only_copy(ctx: Any, reason: str, grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """`grads` are from a derivative of the CompiledFunction that `ctx` belongs to."""
    copies = vars(ctx).setdefault("_copies", weakref.WeakSet([ctx]))
    return _OnlyCopy.apply(copies, reason, *grads)
