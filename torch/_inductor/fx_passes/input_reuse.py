"""
Finds the ops whose result must not be computed into the memory of a graph input.

Reinplacing an op on an input is allowed if a copy_ overwrites that input later. It is
the argument that has to be dead by then, but the result matters as well, because it now
lives in the input. If it is read after the copy_, it has been overwritten. If it is
returned, the caller gets an alias of the input in place of a new tensor.
"""

import operator
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch.fx import Graph, Node
from torch.utils._ordered_set import OrderedSet

from ..fx_utils import get_node_storage


class InputReuse:
    """`inplaceable` has the ops that can update their first argument in place."""

    def __init__(self, graph: Graph, inplaceable: Container[Any]) -> None:
        # Reinplacing replaces an op's arguments, so they are known by their position.
        self._refused: dict[Node, list[int]] = defaultdict(list)
        # For each storage that may end up in an input, the copy_ into that input.
        copy_backs: dict[int | None, Node] = {}
        for node in graph.find_nodes(
            op="call_function", target=torch.ops.aten.copy_.default
        ):
            destination: Any = node.args[0]
            if destination.op in ("placeholder", "get_attr"):
                copy_backs.setdefault(get_node_storage(destination), node)
        copy_backs.pop(None, None)
        if not copy_backs:
            return

        order = {node: i for i, node in enumerate(graph.nodes)}
        users: dict[int | None, OrderedSet[Node]] = defaultdict(OrderedSet)
        for node in graph.nodes:
            users[get_node_storage(node)].update(node.users)

        for node in graph.nodes:
            for argument, result in _updates(node, inplaceable):
                copy_back = copy_backs.get(get_node_storage(argument))
                storage = get_node_storage(result)
                if copy_back is None or storage is None:
                    continue
                is_final = storage == get_node_storage(copy_back.args[1])  # type: ignore[arg-type]
                if any(
                    user.op == "output"
                    or (order[user] > order[copy_back] and not is_final)
                    for user in users[storage]
                ):
                    arguments = enumerate(_arguments(node))
                    self._refused[node] += [i for i, a in arguments if a is argument]
                else:
                    copy_backs[storage] = copy_back

    def allows(self, node: Node, argument: Node) -> bool:
        positions = self._refused.get(node, ())
        return not any(_arguments(node)[i] is argument for i in positions)


def _arguments(node: Node) -> list[Any]:
    return pytree.tree_leaves((node.args, node.kwargs))


def _updates(node: Node, inplaceable: Container[Any]) -> Iterator[tuple[Node, Node]]:
    """Each argument that node could update in place, with the node of its new value."""
    kwargs: Any = node.kwargs
    if node.target is torch.ops.higher_order.auto_functionalized_v2:
        arguments = kwargs["_all_bases"]
    elif node.target is torch.ops.higher_order.auto_functionalized:
        arguments = [kwargs[name] for name in get_mutable_args(node.args[0])[0]]  # type: ignore[arg-type]
    elif "tensors_to_clone" in kwargs:  # a user's kernel
        return _pair(kwargs["kwargs"], node)
    else:
        return _pair(node.args[0] if node.target in inplaceable else None, node)
    # The op's own results come first.
    skipped = len(node.meta.get("val", ())) - len(arguments)
    return _pair([None] * skipped + list(arguments), node)


def _pair(arguments: Any, result: Node) -> Iterator[tuple[Node, Node]]:
    if isinstance(arguments, Node):
        yield arguments, result
    elif arguments is not None:
        for user in result.users:
            if user.target is operator.getitem:
                yield from _pair(arguments[user.args[1]], user)
