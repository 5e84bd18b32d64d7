"""
Prepares the arguments of a mutating op for decompose_auto_functionalized.

Inductor allocates an intermediate only if it must, and may compute a view of one into a
separate buffer. So clone_preserve_strides cannot read the storage around such a view,
and two views of one intermediate need not alias. Graph inputs have the same storage as
in eager, and are left alone.
"""

from collections import Counter
from typing import Any

import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._ordered_set import OrderedSet

from ..fx_utils import get_node_storage


class MutatedBuffers:
    """
    Each prepare_* method takes a node, updates the kwargs (`values`) with which its
    decomposition is traced, and returns the arguments that still have to be cloned.
    """

    def __init__(self, graph: Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self.input_storages = OrderedSet(map(get_node_storage, inputs))

    def prepare_args(
        self, node: Node, values: dict[str, Any], to_clone: tuple[str, ...] | None
    ) -> tuple[str, ...]:
        """For auto_functionalized."""
        op: Any = node.args[0]
        left = []
        for name in get_mutable_args(op)[0] if to_clone is None else to_clone:
            leaves = pytree.tree_leaves(node.kwargs[name])
            if any(self._is_part_of_an_intermediate(x) for x in leaves):
                values[name] = pytree.tree_map_only(Tensor, _copy, values[name])
            else:
                left.append(name)
        return tuple(left)

    def prepare_bases(
        self, node: Node, values: dict[str, Any], to_clone: tuple[int, ...] | None
    ) -> tuple[int, ...]:
        """For auto_functionalized_v2."""
        nodes: Any = node.kwargs.get("_all_bases", [])
        bases = values["_all_bases"] = list(values.get("_all_bases", []))
        uses = Counter(v for k, v in node.kwargs.items() if k.endswith("_base_index"))
        # See Note [View offsets are relative to the base]
        can_move = not any(k.endswith("_storage_offset") for k in node.kwargs)
        left = []
        for i, base in enumerate(nodes):
            clone = to_clone is None or i in to_clone
            shared = uses[i] > 1 and self._is_intermediate(base)
            if (
                (clone or shared)
                and can_move
                and self._is_part_of_an_intermediate(base)
            ):
                bases[i] = _copy(bases[i])
            elif clone:
                left.append(i)
            elif shared:
                # as_strided makes Inductor allocate one buffer with eager's strides.
                # Without it, the op's layout constraints copy each view separately.
                bases[i] = bases[i].as_strided(bases[i].size(), bases[i].stride())
        return tuple(left)

    def _is_intermediate(self, x: Any) -> bool:
        storage = get_node_storage(x) if isinstance(x, Node) else None
        return storage is not None and storage not in self.input_storages

    def _is_part_of_an_intermediate(self, x: Any) -> bool:
        if not self._is_intermediate(x):
            return False
        value = x.meta["val"]
        if is_non_overlapping_and_dense_or_false(value):
            return not statically_known_true(value.storage_offset() == 0)
        # copy_ cannot write to an expanded tensor.
        return not any(statically_known_true(s == 0) for s in value.stride())


def _copy(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.size(), x.stride()).copy_(x)
