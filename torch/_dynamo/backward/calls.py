"""
Helpers that classify the FX nodes of a compiled autograd graph.

The capture sets these keys in node.meta:

    call      the position of the autograd node that it came from. See order.py.
    origin    for a node inlined from an AOTAutograd backward, the id of that
              backward and the node's position in it
    function  for a call of an autograd.Function's backward, the Function's class
"""

import functools
import operator
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from ..external_utils import (
    call_backward,
    call_hook,
    finish_accumulate_grad,
    materialize_grad,
)


def read_of(node: Any) -> tuple[str, int] | None:
    """If the node only indexes a graph argument, returns that name and index."""
    if node.target is operator.getitem and node.args[0].op == "placeholder":
        return node.args[0].target, node.args[1]
    return None


def argument_of(node: Node) -> str | None:
    read = read_of(node)
    return read and read[0]


def is_unpack(node: Node) -> bool:
    return node.target is call_hook and node.kwargs["hook_type"] == "unpack_hook"


def is_python(node: Node) -> bool:
    """Whether the node calls a Python hook or a Python backward function."""
    return any(argument_of(source) == "hooks" for source in node.all_input_nodes)


def sees_accumulated_grad(node: Node) -> bool:
    """Whether the node sets a leaf's .grad, or is a hook that runs after that."""
    if node.target is call_hook:
        kind = node.kwargs["hook_type"]
        return kind == "post_acc_grad_hook" or (
            kind == "post_hook" and not node.args[1]
        )
    return node.target is finish_accumulate_grad


def _is_bound_op(node: Node) -> bool:
    module = getattr(node.target, "__module__", None)
    return module == "torch._dynamo.compiled_autograd.ops"


def is_untraced_cpp(node: Node) -> bool:
    names = "call_cpp_tensor_pre_hooks", "run_non_traceable_cpp_in_eager"
    return getattr(node.target, "__name__", None) in names


def is_bookkeeping(node: Any) -> bool:
    """Whether the node is a getitem or a call of validate_outputs."""
    if _is_bound_op(node):
        return node.target.__name__ == "validate_outputs"
    return node.target is operator.getitem


def is_formula(node: Node) -> bool:
    """
    Whether the node computes gradients: it is a C++ autograd node, an op of an inlined
    AOTAutograd backward, or a Python backward function.
    """
    return not is_bookkeeping(node) and (
        _is_bound_op(node) or "origin" in node.meta or node.target is call_backward
    )


def callee(node: Node) -> Hashable:
    """
    Returns a key that is equal for nodes that run the same code. For a hook, use
    hook_callee().
    """
    if (function := node.meta.get("function")) is not None:
        # The class object is not a good key, as it may be defined anew for each call.
        # The code alone is not either, as all custom ops share one backward.
        return function.__qualname__, hook_callee(function.backward)
    return node.meta.get("origin", node.target)


def hook_callee(hook: Any) -> Hashable:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return getattr(hook, "__code__", type(hook))


def label(node: Any, hooks: Any) -> str:
    """Names what the node calls, for logs. User code gets its file and line."""
    if (function := node.meta.get("function")) is not None:
        name, code = f"{function.__name__}.backward", hook_callee(function.backward)
    elif node.target is call_hook:
        code = hook_callee(hooks[node.args[0].args[1]])
        name = f"The hook {getattr(code, 'co_name', code)}"
    else:
        return getattr(node.target, "__name__", str(node.target))
    if isinstance(code, CodeType):
        return f"{name} ({code.co_filename}:{code.co_firstlineno})"
    return name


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

    if not (_is_bound_op(node) or node.target is materialize_grad):
        return map_arg((node.args, node.kwargs), on_node)

    def visit(arg: Any, in_record: bool = False) -> Any:
        if isinstance(arg, Node):
            return on_node(arg)
        if isinstance(arg, list):
            return [visit(item) for item in arg]
        if isinstance(arg, tuple):  # such as a dtype, a layout and a list of sizes
            return tuple(visit(item, True) for item in arg)
        return on_size(arg) if type(arg) is int and not in_record else arg

    return tuple(map(visit, node.args)), {}


class Form(NamedTuple):
    # Equal for nodes that differ only in their operands and sizes.
    key: Hashable
    operands: list[Node]
    sizes: list[int | Node]


def form_of(node: Node) -> Form:
    operands: list[Node] = []
    sizes: list[int | Node] = []
    rest = map_operands(
        node,
        lambda operand: operands.append(operand) or ...,
        lambda size: sizes.append(size) or NotImplemented,
    )
    return Form((callee(node), repr(rest)), operands, sizes)
