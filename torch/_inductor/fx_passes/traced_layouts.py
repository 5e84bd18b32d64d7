"""
Keeps reinplacing from changing a layout that the graph has built in.

Reinplacing gives the result of an op the layout of its argument, and a scatter that stays
functional loses the layout of its argument. Most ops do not care. But as_strided
addresses a storage by numbers from tracing, and so do the views of auto_functionalized_v2.
"""

from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node
from torch.fx.experimental._input_offsets import has_explicit_offset
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._ordered_set import OrderedSet

from ..fx_utils import get_node_storage
from .mutated_buffers import is_part


class TracedLayouts:
    def __init__(self, graph: Graph) -> None:
        self.has_offsets = any(map(_has_offset, graph.nodes))
        self.has_strides = any(map(_has_strided_views, graph.nodes))
        self._inputs = OrderedSet(
            map(get_node_storage, graph.find_nodes(op="placeholder"))
        )

    def allows(self, node: Node, argument: Node, is_scatter: bool) -> bool:
        """Whether node may be reinplaced into argument."""
        value = argument.meta["val"]
        if _has_strided_views(node):
            return self._is_as_traced(node, argument)
        # The functional form of a HOP has the layout of its argument anyway.
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return True
        if self.has_strides and not is_non_overlapping_and_dense_or_false(value):
            return False
        return is_scatter or not (self.has_offsets and is_part(value))

    def _is_as_traced(self, node: Node, base: Node) -> bool:
        value = base.meta["val"]
        bases: Any = node.kwargs["_all_bases"]
        _, kwargs = node.meta.get("eager_input_vals", ((), None))
        traced = value if kwargs is None else kwargs["_all_bases"][bases.index(base)]
        # A view of an intermediate may be computed into a buffer of its own.
        is_view = getattr(base.target, "is_view", False) and is_part(value)
        if is_view and get_node_storage(base) not in self._inputs:
            return False
        return statically_known_true(sym_eq(value.stride(), traced.stride()))

    def needs_storage(self, base: Node) -> bool:
        """Whether a scatter into a copy of `base` must copy the storage around it too."""
        is_input = get_node_storage(base) in self._inputs
        is_copy = base.target is torch.ops.aten.as_strided.default
        return self.has_offsets and (is_input or is_copy) and is_part(base.meta["val"])


def _has_offset(node: Node) -> bool:
    # A generalized scatter has its views in a list.
    views = node.args[-1] if node.args and isinstance(node.args[-1], list) else ()
    return has_explicit_offset(node) or any(
        getattr(view, "target", None) is torch.ops.aten.as_strided.default
        for view in views
        if not isinstance(view, Node)
    )


def _has_strided_views(node: Node) -> bool:
    return node.target is torch.ops.higher_order.auto_functionalized_v2 and any(
        key.endswith(("_relative_offset", "_storage_offset")) for key in node.kwargs
    )
