"""
Prepares the arguments of a mutating op for decompose_auto_functionalized.

Inductor allocates an intermediate only if it must, and may compute a view of one into a
separate buffer. So clone_preserve_strides cannot read the storage around such a view,
and two views of one intermediate need not alias. A pass may also have replaced the
argument by a tensor with another layout than the one that the decomposition is traced with.
"""

from collections import Counter
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._ordered_set import OrderedSet

from ..fx_utils import get_node_storage


class MutatedBuffers:
    """
    Each prepare_* method takes a node, updates the kwargs (`values`) with which its
    decomposition is traced, and returns the arguments that still have to be cloned.
    """

    def __init__(self, graph: Graph) -> None:
        self.input_storages = OrderedSet(
            map(get_node_storage, graph.find_nodes(op="placeholder"))
        )
        # Reinplacing may have put any intermediate into an input that is written.
        self.writes_to_a_part = any(
            is_part(node.args[0].meta.get("val"))  # type: ignore[union-attr]
            for node in graph.find_nodes(
                op="call_function", target=torch.ops.aten.copy_.default
            )
        )

    def prepare_args(
        self, node: Node, values: dict[str, Any], to_clone: tuple[str, ...] | None
    ) -> tuple[str, ...]:
        """For auto_functionalized."""
        op: Any = node.args[0]
        left = []
        for name in get_mutable_args(op)[0] if to_clone is None else to_clone:
            leaves = map(pytree.tree_leaves, (node.kwargs[name], values[name]))
            if any(map(self._needs_copy, *leaves)):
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
            if to_clone is None or i in to_clone:
                if can_move and self._needs_copy(base, bases[i]):
                    bases[i] = _copy(bases[i])
                else:
                    left.append(i)
            elif uses[i] > 1 and get_node_storage(base) not in self.input_storages:
                # as_strided makes Inductor allocate one buffer with eager's strides.
                # Without it, the op's layout constraints copy each view separately.
                bases[i] = bases[i].as_strided(bases[i].size(), bases[i].stride())
        return tuple(left)

    @disable_proxy_modes_tracing()  # The trace has no proxies for the sizes of x.
    def _needs_copy(self, x: Any, traced: Tensor) -> bool:
        """Whether x may not lie in its storage as `traced`, its value in eager, does."""
        # copy_ cannot write to an expanded tensor.
        if not isinstance(x, Node) or any(
            statically_known_true(s == 0) for s in traced.stride()
        ):
            return False
        value = x.meta["val"]
        layouts = ((t.storage_offset(), *t.stride()) for t in (value, traced))
        if not statically_known_true(sym_eq(*layouts)):
            return True
        if get_node_storage(x) in self.input_storages:
            return False
        return self.writes_to_a_part or is_part(value)


def is_part(t: object) -> bool:
    """Whether t is a tensor that may have gaps, or start inside its storage."""
    return (
        isinstance(t, Tensor)
        and t.layout == torch.strided
        and not (
            is_non_overlapping_and_dense_or_false(t)
            and statically_known_true(t.storage_offset() == 0)
        )
    )


def _copy(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.size(), x.stride()).copy_(x)
