"""
Helpers that classify the FX nodes of a compiled autograd graph.

The capture sets these keys in node.meta:

    node      the position of the autograd node that it came from, in eager's order
    call      the same, but that of its host if it was moved into an inlined backward
    role      what it does in the place of the eager engine. See Role.
    name      for a call of a C++ autograd node, its name
    origin    for a node inlined from an AOTAutograd backward, the id of that
              backward and the node's position in it
    function  for a call of an autograd.Function's backward, the Function's class_key()
    reason    for a node that is known to be a step, why
    has_grad  for an accumulation, whether the leaf had a .grad
"""

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from types import BuiltinFunctionType, CodeType
from typing import Any, NamedTuple

import torch
from torch._ops import OperatorBase
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...external_utils import (
    call_accumulate_grad,
    call_backward,
    call_hook,
    materialize_grad,
)


aten = torch.ops.aten
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_INDEXING_OPS = {
    aten.select,
    aten.select_backward,
    aten.select_scatter,
    aten.slice,
    aten.slice_backward,
    aten.slice_scatter,
}


class Role(enum.Enum):
    FORMULA = enum.auto()
    # The backward of a C++ autograd::Function that is not marked as traceable.
    OPAQUE_FORMULA = enum.auto()
    VALIDATION = enum.auto()
    CPP_HOOK = enum.auto()
    # The sum of two gradients for the same input of an autograd node.
    SUM = enum.auto()


def read_of(node: Any) -> tuple[str, int] | None:
    """If the node only indexes a graph argument, returns that name and index."""
    if node.target is operator.getitem and node.args[0].op == "placeholder":
        return node.args[0].target, node.args[1]
    return None


def argument_of(node: Node) -> str | None:
    read = read_of(node)
    return read and read[0]


def is_sum(node: Node) -> bool:
    return node.meta.get("role") is Role.SUM


def accumulations(graph: Graph) -> list[Any]:
    return graph.find_nodes(op="call_function", target=call_accumulate_grad)


def is_unpack(node: Node) -> bool:
    return node.target is call_hook and node.kwargs["hook_type"] == "unpack_hook"


def is_python(node: Node) -> bool:
    """Whether the node calls a Python hook or a Python backward function."""
    return any(argument_of(source) == "hooks" for source in node.all_input_nodes)


def hook_index(node: Node) -> int:
    """Returns the index in `hooks` of what a Python node calls."""
    return next(s.args[1] for s in node.all_input_nodes if argument_of(s) == "hooks")  # type: ignore[return-value]


def is_foreign(node: Node) -> bool:
    """Whether the node may run code that is not PyTorch's."""
    if is_python(node) or node.meta.get("role") in (Role.OPAQUE_FORMULA, Role.CPP_HOOK):
        return True
    return getattr(node.target, "is_custom_function", False) or any(
        isinstance(op, torch._ops.OpOverload) and op.namespace not in ("aten", "prims")
        for op in (node.target, *node.args[:1])  # a HOP takes its op as an argument
    )


def is_bookkeeping(node: Node) -> bool:
    is_read = node.target in (operator.getitem, getattr)
    return is_read or node.meta.get("role") is Role.VALIDATION


def is_formula(node: Node) -> bool:
    """
    Whether the node computes gradients: it is a C++ autograd node, an op of an inlined
    AOTAutograd backward, or a Python backward function.
    """
    return not is_bookkeeping(node) and (
        node.meta.get("role") is Role.FORMULA
        or "origin" in node.meta
        or node.target is call_backward
    )


def reads_data(node: Node) -> bool:
    """Whether a size or a number that the node returns depends on a tensor's values."""
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return any(tag in getattr(node.target, "tags", ()) for tag in tags)


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether they are dense, and of no subclass that runs its own Python for each op."""
    return all(type(t) in PLAIN_TYPES and t.layout == torch.strided for t in tensors)


def is_aot(ctx: Any) -> bool:
    """Whether an autograd node, or an item of `hooks`, is a compiled forward's."""
    return hasattr(getattr(ctx, "_forward_cls", None), "_aot_id")


def is_leaf(node: Any) -> bool:
    """Whether an autograd node accumulates into a .grad."""
    return type(node) is torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def function_of(item: Any) -> Any:
    """Returns the user's function behind an item of `hooks`, which may be a ctx."""
    if isinstance(item, torch._C._FunctionBase):
        return item._forward_cls.backward  # type: ignore[attr-defined]
    return item


def _code(fn: Any) -> Hashable:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", type(fn))


def class_key(function: Any) -> Hashable:
    # The class object is not a good key, as it may be defined anew for each call, with
    # a closure that holds tensors.
    # The code alone is not either, as all custom ops share one backward.
    return function.__qualname__, _code(function.backward)


def code_of(item: Any) -> Hashable:
    """Returns a key that is equal for items of `hooks` that run the same code."""
    if isinstance(item, torch._C._FunctionBase):
        return class_key(item._forward_cls)  # type: ignore[attr-defined]
    return _code(item)


def callee(node: Node) -> Hashable:
    """Returns a key that is equal for nodes that run the same code, hooks aside."""
    return node.meta.get("function") or node.meta.get("origin", node.target)


def name_of(item: Any) -> str:
    """Names an item of `hooks`, with its file and line."""
    code = _code(inspect.unwrap(function_of(item)))
    if isinstance(item, torch._C._FunctionBase):
        name = f"{item._forward_cls.__name__}.backward"  # type: ignore[attr-defined]
    else:
        name = f"the hook {getattr(code, 'co_name', code)}"
    if isinstance(code, CodeType):
        return f"{name} ({code.co_filename}:{code.co_firstlineno})"
    return name


def label(node: Node, hooks: Any = ()) -> str:
    if hooks and node.target in (call_hook, call_backward):
        return name_of(hooks[hook_index(node)])
    return node.meta.get("name") or getattr(node.target, "__name__", str(node.target))


def _is_indexing(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.overloadpacket in _INDEXING_OPS
    return node.meta.get("name") in ("SelectBackward0", "SliceBackward0")


def map_operands(
    node: Node, on_value: Callable[[Node], Any], on_size: Callable[[int | Node], Any]
) -> Any:
    """
    Maps over the node's (args, kwargs), calling `on_size` for sizes and `on_value` for
    other input nodes.

    The engine passes a size to a C++ autograd node as a constant until the size
    changes, and as a read of `sizes` from then on. `on_size` gets both forms. It also
    gets that node's other ints, which cannot be told apart from sizes.
    """

    def on_node(arg: Node) -> Any:
        return on_size(arg) if argument_of(arg) == "sizes" else on_value(arg)

    is_builtin = node.meta.get("role") in (Role.FORMULA, Role.VALIDATION)
    if not (is_builtin or node.target is materialize_grad or _is_indexing(node)):
        return map_arg((node.args, node.kwargs), on_node)

    def visit(arg: Any, in_record: bool = False) -> Any:
        if isinstance(arg, Node):
            return on_node(arg)
        if isinstance(arg, list):
            return [visit(item) for item in arg]
        if isinstance(arg, tuple):  # such as a dtype, a layout and a list of sizes
            return tuple(visit(item, True) for item in arg)
        return on_size(arg) if type(arg) is int and not in_record else arg

    return tuple(map(visit, node.args)), map_arg(node.kwargs, on_node)


class Form(NamedTuple):
    # Equal for nodes that differ only in their operands and sizes.
    key: Hashable
    operands: list[Node]
    sizes: list[int | Node]
    # Whether it puts a gradient into a part of a tensor, which its sizes then locate.
    is_indexing: bool


def form_of(node: Node) -> Form:
    operands: list[Node] = []
    sizes: list[int | Node] = []
    rest = map_operands(
        node,
        lambda operand: operands.append(operand) or ...,
        lambda size: sizes.append(size) or NotImplemented,
    )
    if node.target is call_accumulate_grad:
        # Leave out the old .grad, so that a block repeats whether it has one or not.
        rest = rest[0][-2:]
    # An op is the same wherever it was inlined, but a closure is known only by its place.
    is_op = isinstance(node.target, (OperatorBase, BuiltinFunctionType))
    key = node.target if is_op else callee(node)
    return Form((key, repr(rest)), operands, sizes, _is_indexing(node))
