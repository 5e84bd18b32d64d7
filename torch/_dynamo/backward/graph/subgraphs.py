"""Makes the HOP subgraphs of an inlined AOTAutograd backward traceable by Dynamo."""

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch.fx import Graph, GraphModule, Node

from .nodes import reads_data


def with_opaque_regions(gm: GraphModule, prefix: str, hide: bool = True) -> GraphModule:
    """
    Replaces each call of invoke_subgraph, and each auto_functionalized_v2 call of a HOP
    whose subgraph mutates an input, with a call of an allow_in_graph function.

    Dynamo cannot trace those ops, and does not need to trace their subgraphs a second
    time. AOTAutograd sees the op again, and still compiles all calls with the same
    identifier once. Identifiers are unique only within `gm`, so they get `prefix`.
    """
    modules = [m for m in gm.modules() if isinstance(m, GraphModule)]
    if not any(_is_untraceable(node) for m in modules for node in m.graph.nodes):
        return gm

    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    result = GraphModule(gm, graph)
    regions = [node for node in graph.nodes if _is_untraceable(node)]
    bodies = {
        n.target for r in regions for n in r.all_input_nodes if n.op == "get_attr"
    }
    for name, child in list(result.named_children()):
        if isinstance(child, GraphModule):
            visible = hide and name not in bodies  # e.g. a branch of cond
            setattr(result, name, with_opaque_regions(child, prefix, visible))
    for node in regions:
        if "identifier" in node.kwargs:
            node.update_kwarg("identifier", f"{prefix}{node.kwargs['identifier']}")
        elif node.target is torch.ops.higher_order.invoke_subgraph:
            node.update_arg(1, f"{prefix}{node.args[1]}")
        if hide:
            _hide(result, node)
    result.recompile()
    return result


def _is_untraceable(node: Node) -> bool:
    hops = torch.ops.higher_order
    if node.target is hops.auto_functionalized_v2:
        return isinstance(node.args[0], torch._ops.HigherOrderOperator)
    return node.target is hops.invoke_subgraph


def _hide(gm: GraphModule, node: Node) -> None:
    op: Any = node.target
    leaves, spec = pytree.tree_flatten((node.args, node.kwargs))
    inputs = {
        i: x for i, x in enumerate(leaves) if isinstance(x, Node) and x.op != "get_attr"
    }
    constants = [
        None if i in inputs else getattr(gm, x.target) if isinstance(x, Node) else x  # type: ignore[arg-type]
        for i, x in enumerate(leaves)
    ]
    positions = list(inputs)

    @torch._dynamo.allow_in_graph  # type: ignore[misc]
    def call_region(*values: Any) -> Any:
        given = dict(zip(positions, values))
        filled = [given.get(i, constant) for i, constant in enumerate(constants)]
        args, kwargs = pytree.tree_unflatten(filled, spec)
        return op(*args, **kwargs)

    # See Note [Cache keys for a compiled backward]
    call = pytree.tree_unflatten(constants, spec)
    call_region._aot_cache_key = op, *call, positions  # type: ignore[attr-defined]

    attributes = [x for x in node.all_input_nodes if x.op == "get_attr"]
    node.target, node.args, node.kwargs = call_region, tuple(inputs.values()), {}  # type: ignore[assignment]
    node.meta["is_region"] = True
    for attribute in attributes:
        if not attribute.users:
            gm.graph.erase_node(attribute)


def needs_scalar_outputs(gm: GraphModule) -> bool:
    """
    The backward of while_loop reads a tensor's value, and so do the loops that Inductor
    generates for map and scan. By default that is a graph break, which is an error inside
    a subgraph.
    """
    _, *subgraphs = (m for m in gm.modules() if isinstance(m, GraphModule))
    inner = (node for subgraph in subgraphs for node in subgraph.graph.nodes)
    return bool(subgraphs) and (
        any(map(reads_data, inner)) or any(map(_has_loop, (gm, *subgraphs)))
    )


def _has_loop(gm: GraphModule) -> bool:
    return any(node.target in (map_impl, scan_op) for node in gm.graph.nodes)
