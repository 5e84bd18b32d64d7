"""
What the nodes of a captured backward are.

The capture leaves these keys in node.meta:

    call      the autograd node that it belongs to. See order.py.
    origin    for a node that is pasted from a compiled backward, which node of which
    function  for the backward of an autograd.Function, its class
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
    """The argument of the graph and the index into it, if that is all that a node is."""
    if node.target is operator.getitem and node.args[0].op == "placeholder":
        return node.args[0].target, node.args[1]
    return None


def argument_of(node: Node) -> str | None:
    read = read_of(node)
    return read and read[0]


def is_unpack(node: Node) -> bool:
    return node.target is call_hook and node.kwargs["hook_type"] == "unpack_hook"


def is_python(node: Node) -> bool:
    """Whether it calls a hook or a backward function of the user's."""
    return any(argument_of(source) == "hooks" for source in node.all_input_nodes)


def sees_accumulated_grad(node: Node) -> bool:
    """Whether it is the store to a leaf's .grad, or a hook that follows that."""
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
    """Whether it only picks or checks the results of another node."""
    if _is_bound_op(node):
        return node.target.__name__ == "validate_outputs"
    return node.target is operator.getitem


def is_formula(node: Node) -> bool:
    """Whether it computes gradients, as opposed to checking, summing or storing them."""
    return not is_bookkeeping(node) and (
        _is_bound_op(node) or "origin" in node.meta or node.target is call_backward
    )


def callee(node: Node) -> Hashable:
    """Equal for nodes that run the same code. For a hook, see hook_callee()."""
    if (function := node.meta.get("function")) is not None:
        # A class may be defined anew for each call, and all custom ops share their code.
        return function.__qualname__, hook_callee(function.backward)
    return node.meta.get("origin", node.target)


def hook_callee(hook: Any) -> Hashable:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return getattr(hook, "__code__", type(hook))


def label(node: Any, hooks: Any) -> str:
    """What a node calls, with the user's line if it has one."""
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
    Maps (args, kwargs). The engine writes a size into the arguments of a formula as a
    constant until it changes, and as a node from then on. `on_size` gets both, and also
    the formula's other ints, which look the same.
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
