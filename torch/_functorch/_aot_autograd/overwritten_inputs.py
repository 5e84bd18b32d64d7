"""
Keeps the backward from reading an input that the forward has since overwritten.

In the joint graph a placeholder stands for the value of an input before the forward, so
a partitioner is free to save it and recompute from it. But at runtime the saved tensor
is the input itself, and holds the new value. Its version counter does not tell, because
it is bumped before the tensor is saved.
"""

import operator

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .descriptors import SavedForBackwardsAOTOutput


aten = torch.ops.aten


def save_copies_of_overwritten_inputs(
    fw_module: GraphModule, bw_module: GraphModule, num_fwd_outputs: int
) -> None:
    """Makes the forward save a copy in place of each such input, or view of one."""
    fw, bw = fw_module.graph, bw_module.graph
    output = fw.output_node()
    results: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    stale = [n for n in results[num_fwd_outputs:] if _is_overwritten(n)]
    if not stale:
        return
    placeholders = {node.name: node for node in bw.find_nodes(op="placeholder")}
    last_input = fw.find_nodes(op="placeholder")[-1]
    for saved in stale:
        original = placeholders[saved.name]
        # The backward may write to the input too, and needs the real one for that.
        readers = [user for user in original.users if not _writes_to(user, original)]
        if not readers:
            continue
        value = saved.meta["val"]
        op, arity = (
            (aten.clone.default, 1) if _clones_alike(value) else (aten.copy.default, 2)
        )
        with fw.inserting_after(last_input if saved.op == "placeholder" else saved):
            copy = fw.create_node(
                "call_function", op, (saved,) * arity, name=f"{saved.name}_copy"
            )
        with bw.inserting_after(original):
            placeholder = bw.placeholder(copy.name)
        with value.fake_mode, torch.no_grad():
            copy.meta["val"] = placeholder.meta["val"] = op(*(value,) * arity)
        for reader in readers:
            reader.replace_input_with(original, placeholder)

        index = results.index(saved, num_fwd_outputs)
        if original.users:
            results.insert(index + 1, copy)
            descs = output.meta["desc"]
            output.meta["desc"] = [*descs, SavedForBackwardsAOTOutput(len(descs))]
        else:
            results[index] = copy
            bw.erase_node(original)
    output.args = (tuple(results),)
    fw_module.recompile()
    bw_module.recompile()


def _clones_alike(t: Tensor) -> bool:
    """
    Whether clone is enough. What the backward recomputes may depend on the strides and
    the offset, which only copy keeps. But that cannot write to an expanded tensor.
    """
    if t.layout != torch.strided or any(
        statically_known_true(s == 0) for s in t.stride()
    ):
        return True
    is_dense = is_non_overlapping_and_dense_or_false(t)
    return is_dense and statically_known_true(t.storage_offset() == 0)


def _is_overwritten(node: object) -> bool:
    # Follow the ops, since the fake storage of a view is stale once a pass has removed
    # the clone that it was a view of.
    while isinstance(node, Node):
        if node.op == "placeholder":
            return node.meta.get("overwritten_by_forward", False)
        is_view = getattr(node.target, "is_view", False)
        if not is_view and node.target not in (
            operator.getitem,
            aten._unsafe_view.default,
        ):
            break
        node = node.args[0]
    return False


def _writes_to(user: Node, node: Node) -> bool:
    return user.target is aten.copy_.default and user.args[0] is node
