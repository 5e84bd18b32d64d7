"""
Lets run_decompositions functionalize a module whose mutated state shares memory.

A functional graph takes its inputs to be disjoint. So of the parameters and buffers that
overlap, it gets only the one that spans the others, and they become views of that one.
The program writes that tensor back, which updates them all.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.input_overlap import shared_storages
from torch._library.utils import zip_schema
from torch.fx import GraphModule, Node
from torch.fx.graph_module import _get_attr, _get_attr_via_attr_list


aten = torch.ops.aten


def merge_shared_state(module: GraphModule) -> None:
    """Rewrites `module`, which must be a fresh result of ExportedProgram.module()."""
    state: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    state.update(module.named_buffers(remove_duplicate=False))
    names, tensors = list(state), list(state.values())
    for storage in shared_storages(tensors):
        group = {names[i]: tensors[i] for i in storage.overlapping or ()}
        nodes = [n for n in module.graph.find_nodes(op="get_attr") if n.target in group]
        if not any(map(_is_written, nodes)):
            continue
        # Prefer a name that the graph uses, since a later step may drop the others.
        used = [str(node.target) for node in nodes if node.users]
        owner = next((n for n in (*used, *group) if _spans(group[n], group)), None)
        if owner is None:
            raise RuntimeError(
                f"Cannot decompose a program that mutates one of {sorted(group)}, which "
                "overlap in memory. Register a contiguous tensor that spans them all as "
                "a buffer too, or give each its own memory."
            )
        for node in nodes:
            if node.target != owner:
                _replace_by_view(node, owner, group[owner], group[str(node.target)])
        for name in group.keys() - {owner}:
            _give_own_storage(module, name)
    module.recompile()


def _is_written(node: Node) -> bool:
    """Whether an op writes to this tensor or to a view of it."""
    for user in node.users:
        if isinstance(user.target, torch._ops.OpOverload):
            for info, arg in zip_schema(user.target._schema, user.args, user.kwargs):
                is_node = arg is node or (isinstance(arg, list) and node in arg)
                if is_node and info.alias_info and (info.is_write or _is_written(user)):
                    return True
        elif isinstance(user.target, torch._ops.HigherOrderOperator):
            if _may_write(user):
                return True
        elif user.target is operator.getitem and _is_written(user):
            return True
    return False


def _may_write(hop: Node) -> bool:
    if "_all_bases" in hop.kwargs or isinstance(hop.args[0], torch._ops.OpOverload):
        return True
    owner = hop.graph.owning_module
    bodies = (
        _get_attr(owner, str(n.target))  # type: ignore[arg-type]
        for n in hop.all_input_nodes
        if n.op == "get_attr"
    )
    return any(
        _is_written(placeholder)
        for body in bodies
        if isinstance(body, GraphModule)
        for placeholder in body.graph.find_nodes(op="placeholder")
    )


def _spans(owner: Tensor, group: dict[str, Tensor]) -> bool:
    def is_inside(t: Tensor) -> Any:
        first = t.storage_offset() - owner.storage_offset()
        last = first + sum((n - 1) * s for n, s in zip(t.size(), t.stride()))
        # as_strided counts from the start of the storage, which a write does not keep.
        has_view = t.is_contiguous() or owner.storage_offset() == 0
        return (
            t.dtype == owner.dtype and has_view and 0 <= first <= last < owner.numel()
        )

    return all(
        t is owner or (owner.is_contiguous() and is_inside(t)) for t in group.values()
    )


def _replace_by_view(node: Node, name: str, owner: Tensor, t: Tensor) -> None:
    graph = node.graph
    with graph.inserting_before(node):
        view = graph.get_attr(name)
        start = t.storage_offset() - owner.storage_offset()
        if t is owner:
            steps = []
        elif t.is_contiguous():
            steps = [
                (aten.view.default, [-1]),
                (aten.slice.Tensor, 0, start, start + t.numel()),
                (aten.view.default, list(t.size())),
            ]
        else:
            steps = [(aten.as_strided.default, list(t.size()), list(t.stride()), start)]
        for op, *args in steps:
            view = graph.call_function(op, (view, *args))
            user = next(iter(node.users), node)
            for key in user.meta.keys() & {"nn_module_stack", "stack_trace"}:
                view.meta[key] = user.meta[key]
    node.replace_all_uses_with(view)
    graph.erase_node(node)


def _give_own_storage(module: GraphModule, name: str) -> None:
    *path, field = name.split(".")
    parent = _get_attr_via_attr_list(module, path)
    old = getattr(parent, field)
    new = torch.empty_strided(
        old.size(), old.stride(), dtype=old.dtype, device=old.device
    )
    if field in parent._parameters:
        parent._parameters[field] = torch.nn.Parameter(new, old.requires_grad)
    else:
        parent._buffers[field] = new
