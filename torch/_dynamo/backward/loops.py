"""Finds the graphs whose HOP subgraphs Dynamo can trace only with scalar outputs on."""

import torch
from torch.fx import GraphModule


def needs_scalar_outputs(gm: GraphModule) -> bool:
    """
    The backward of while_loop reads a tensor's value, and so do the loops that Inductor
    generates for map and scan. By default that is a graph break, which is an error inside
    a subgraph.
    """
    _, *subgraphs = (m for m in gm.modules() if isinstance(m, GraphModule))
    return bool(subgraphs) and (
        any(map(_reads_tensor_data, subgraphs)) or any(map(_has_loop, (gm, *subgraphs)))
    )


def _reads_tensor_data(gm: GraphModule) -> bool:
    tags = {tag for node in gm.graph.nodes for tag in getattr(node.target, "tags", ())}
    return bool(
        tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    )


def _has_loop(gm: GraphModule) -> bool:
    return any(
        isinstance(node.target, torch._ops.HigherOrderOperator)
        and node.target.name() in ("map_impl", "scan")
        for node in gm.graph.nodes
    )
