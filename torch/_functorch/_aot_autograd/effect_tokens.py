"""Removes the effect tokens from an AOTAutograd backward, for compiled autograd."""

import operator

import torch
from torch.fx import Graph, GraphModule, Node


def without_effect_tokens(gm: GraphModule) -> GraphModule:
    """
    Replaces each with_effects by a plain call of its op, and each token by None.

    Tokens order the effects within one AOTAutograd graph, and are unused once that
    graph is inlined into another. The compiled autograd graph runs in program order,
    and AOTAutograd adds new tokens when it compiles that graph.
    """
    with_effects = torch.ops.higher_order.with_effects
    if not gm.graph.find_nodes(op="call_function", target=with_effects):
        return gm

    prims = torch.ops.prims
    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    for node in list(graph.nodes):
        if node.target is with_effects:
            _unwrap(node)
        elif node.target in (prims._make_token.default, prims._sink_tokens.default):
            _replace(node, None)
    return GraphModule(gm, graph)


def _unwrap(node: Node) -> None:
    _, op, *args = node.args
    hops = torch.ops.higher_order
    # See [NOTE: with_effects return type]
    if isinstance(op, torch._ops.OpOverload):
        returns_tuple = len(op._schema.returns) > 1
    else:
        returns_tuple = op in (hops.invoke_subgraph, hops.invoke_leaf_function) or any(
            user.args[1] not in (0, 1) for user in node.users
        )
    node.target, node.args = op, tuple(args)  # type: ignore[assignment]
    for user in list(node.users):
        index = user.args[1]
        if user.target is not operator.getitem or not isinstance(index, int):
            raise AssertionError(f"expected with_effects to be unpacked, got {user}")
        if index == 0:
            _replace(user, None)
        elif returns_tuple:
            user.args = (node, index - 1)
        else:
            _replace(user, node)


def _replace(node: Node, value: Node | None) -> None:
    for user in list(node.users):
        user.args = torch.fx.map_arg(user.args, lambda n: value if n is node else n)  # type: ignore[arg-type]
        user.kwargs = torch.fx.map_arg(user.kwargs, lambda n: value if n is node else n)  # type: ignore[arg-type]
    node.graph.erase_node(node)
