"""
Adds the result of a matmul or a scatter to a tensor in the kernel that computes it.

Note [Accumulating in place]
Functionalization turns `total += a @ b` into copy_(total, total + a @ b). So the product
is allocated, written and read again, and so is the sum. That is the fate of each weight's
gradient when gradients are accumulated.

Some ops have an accumulating form. It takes `total` and then the op's own arguments, and
adds the op's result to `total`, as addmm_ does for mm. This pass takes a sum apart into
its terms, and calls that form for each term that has one. It looks through transposes and
reshapes of a term, and applies their inverse to `total`. The other terms are added last.

`total` is an input that the graph overwrites anyway, and that nothing but the sum reads.
Nothing but the sum may read a term either. A custom op gets its accumulating form from
torch.library.register_accumulate. That is used for any other `total` too, through
auto_functionalized_v2, so that reinplacing decides whether `total` has to be copied.

To add several terms one by one changes the order of the additions. Each is then rounded
at the size of `total`, which in a 16-bit dtype would lose small terms. So there only a
lone matmul is accumulated, which rounds once where the sum rounded twice.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._dynamo.utils import counters
from torch._library import accumulate
from torch._ops import OpOverload
from torch._prims_common import compute_required_storage_length
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import (
    has_free_symbols,
    statically_known_true,
    sym_eq,
)
from torch.fx.immutable_collections import immutable_list

from .. import config, inductor_prims
from ..fx_utils import get_node_storage
from ..utils import use_aten_gemm_kernels
from ..virtualized import V
from .reinplace import graph_call_function, META_ONLY_OPS


aten, prims = torch.ops.aten, torch.ops.prims

_PRODUCTS = {
    aten.mm.default: aten.addmm_.default,
    aten.bmm.default: aten.baddbmm_.default,
}
# These add something to their first argument already.
_SUMS_OF_PRODUCTS = {
    aten.addmm.default: aten.addmm_.default,
    aten.baddbmm.default: aten.baddbmm_.default,
}
_SCATTERS = {
    aten.index_put.default: aten.index_put_.default,
    aten._unsafe_index_put.default: inductor_prims._unsafe_index_put_,
    aten._unsafe_masked_index_put_accumulate.default: inductor_prims.masked_index_add_,
}
_RESHAPES = (
    aten.reshape.default,
    aten.view.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
)


@dataclasses.dataclass
class _Term:
    """A call of an accumulating op, which is still to be given its `total`."""

    node: Node
    op: OpOverload
    args: Sequence[Any]
    # The views that lead from `total` to a tensor of the shape of `node`.
    views: Sequence[tuple[Any, ...]]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


class _Sum:
    """The terms that add up to `root`. Its total is to be laid out like `layout`."""

    def __init__(self, root: Node, layout: torch.Tensor, total: Node) -> None:
        self.root, self._total = root, total
        self.terms: list[_Term] = []
        # The terms that have no accumulating form.
        self.others: list[Node] = []
        # The nodes that were taken apart, each before its operands.
        self.parts: list[Node] = []
        self._visit(layout)

    def _visit(self, layout: torch.Tensor) -> None:
        # A loop, since the sum over the steps of an RNN is too deep for recursion.
        pending = [self.root]
        while pending:
            node = pending.pop()
            is_own = node is self.root or _has_one_use(node)
            if node is self._total or not is_own:
                self.others.append(node)
            elif (operands := _addends(node)) is not None:
                self.parts.append(node)
                pending += reversed(operands)
                if term := _added_by(node, ()):
                    self.terms.append(term)
            elif found := _terms_under_views(node, layout):
                self.terms += found[0]
                self.parts += found[1]
            elif not _is_zeros(node):
                self.others.append(node)

    def is_precise(self) -> bool:
        dtype = self.root.meta["val"].dtype
        if not dtype.is_floating_point or dtype.itemsize >= 4:
            return True
        is_lone = len(self.terms) == len(self.others) == 1
        return is_lone and self.terms[0].op not in _SCATTERS.values()


def _has_one_use(node: Node) -> bool:
    readers = [user for user in node.users if user.target not in META_ONLY_OPS]
    uses = (pytree.tree_leaves((user.args, user.kwargs)) for user in readers)
    return sum(argument is node for each in uses for argument in each) == 1


def _is_like(node: Any, other: Node) -> bool:
    """Whether to add the two involves no broadcast, promotion or transfer."""
    a, b = node.meta.get("val") if isinstance(node, Node) else None, other.meta["val"]
    return (
        isinstance(a, torch.Tensor)
        and a.layout == b.layout == torch.strided
        and (a.dtype, a.device, a.ndim) == (b.dtype, b.device, b.ndim)
        and statically_known_true(sym_eq(a.shape, b.shape))
    )


def _has_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(
        statically_known_true(size == 1) or statically_known_true(x == y)
        for size, x, y in zip(a.shape, a.stride(), b.stride())
    )


def _is_zeros(node: Any) -> bool:
    return node.target is aten.full.default and node.args[1] == 0


def _addends(node: Node) -> Sequence[Any] | None:
    """Returns the operands that `node` sums. It may add more. See _added_by()."""
    if node.target is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1:
        operands = node.args
    elif node.target is aten.copy.default:
        operands = node.args[1:2]
    elif node.target is aten.clone.default or _added_by(node, ()):
        operands = node.args[:1]
    else:
        return None
    return operands if all(_is_like(operand, node) for operand in operands) else None


def _added_by(node: Node, views: Sequence[Any]) -> _Term | None:
    """For an op that adds something to its first argument, returns that."""
    op: Any = node.target
    # The fourth argument is `accumulate`, if the op has that.
    if op in _SCATTERS and len(node.args) == 4 and node.args[3] is not False:
        return _Term(node, _SCATTERS[op], node.args[1:], views)
    if op not in _SUMS_OF_PRODUCTS or not use_aten_gemm_kernels():
        return None
    is_unscaled = all(factor == 1 for factor in node.kwargs.values())
    return (
        _Term(node, _SUMS_OF_PRODUCTS[op], node.args[1:], views)
        if is_unscaled
        else None
    )


def _computed_by(
    node: Node, layout: torch.Tensor, views: Sequence[Any]
) -> _Term | None:
    if node.target in _PRODUCTS and use_aten_gemm_kernels():
        return _Term(node, _PRODUCTS[node.target], node.args, views)
    form = accumulate.find(node.target)
    if form and not node.meta.get("unbacked_bindings"):
        is_flexible = torch.Tag.flexible_layout in form.tags
        if is_flexible or _has_strides(layout, node.meta["val"]):
            return _Term(node, form, node.args, views, dict(node.kwargs))
    return None


def _terms_under_views(
    root: Node, layout: torch.Tensor
) -> tuple[list[_Term], list[Node]] | None:
    """Returns the terms and the parts of `root`, if every term can be accumulated."""
    terms, parts = [], []
    pending: list[Any] = [(root, layout, ())]
    while pending:
        node, layout, views = pending.pop()
        if _is_zeros(node):
            continue
        if node is not root and not _has_one_use(node):
            return None
        parts.append(node)
        if term := _computed_by(node, layout, views):
            terms.append(term)
        elif _is_widened_product(node):
            product = node.args[0]
            parts.append(product)
            terms.append(
                _Term(node, inductor_prims.widened_addmm_, product.args, views)
            )
        elif (operands := _addends(node)) is not None:
            pending += ((operand, layout, views) for operand in reversed(operands))
            if term := _added_by(node, views):
                terms.append(term)
        elif view := _inverse_view(node, layout):
            with V.fake_mode:
                layout = view[0](layout, *view[1:])
            pending.append((node.args[0], layout, (*views, view)))
        else:
            return None
    return terms, parts


def _inverse_view(node: Any, layout: torch.Tensor) -> tuple[Any, ...] | None:
    """Returns the op and the arguments that give `layout` the shape of node's source."""
    if node.target is aten.permute.default:
        dims = [dim % layout.ndim for dim in node.args[1]]
        return aten.permute.default, [dims.index(dim) for dim in range(layout.ndim)]
    if node.target not in _RESHAPES:
        return None
    source = node.args[0].meta["val"]
    if has_free_symbols([*source.shape, *layout.shape, *layout.stride()]):
        return None
    try:
        with V.fake_mode:
            view = layout.view(source.shape)
    except (RuntimeError, ValueError):
        return None
    # Inductor is free to lower a view() to a copy.
    return aten.as_strided.default, list(view.shape), list(view.stride())


def _is_widened_product(node: Any) -> bool:
    """Whether it casts a 16-bit matmul to float32, and cuBLAS can do both at once."""
    if node.target is not prims.convert_element_type.default:
        return False
    product, value = node.args[0], node.meta["val"]
    return (
        product.target is aten.mm.default
        and product.meta["val"].dtype in (torch.float16, torch.bfloat16)
        and value.dtype is torch.float32
        and value.is_cuda
        and torch.version.hip is None
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
        and use_aten_gemm_kernels()
        and not config.emulate_precision_casts
        and _has_one_use(product)
    )


def _sum_into_input(total: Node) -> _Sum | None:
    """Returns the largest sum that has `total` as a term, if it has no other reader."""
    readers = [
        user
        for user in total.users
        if user.target not in META_ONLY_OPS
        and not (user.target is aten.copy_.default and user.args[0] is total)
    ]
    if len(readers) != 1:
        return None
    root, user = total, readers[0]
    while root in (_addends(user) or ()):
        if sum(arg is root for arg in pytree.tree_leaves(user.args)) > 1:
            break
        root = user
        if len(root.users) != 1:
            break
        (user,) = root.users
    return None if root is total else _Sum(root, total.meta["val"], total)


def _is_read_through_alias(graph: Graph, total: Node) -> bool:
    """A backward may get a tensor and a saved view of it. Parts of a bucket are fine."""
    storage = get_node_storage(total)
    start, end = _extent(total.meta["val"])
    for node in graph.find_nodes(op="placeholder"):
        if node is not total and get_node_storage(node) == storage:
            low, high = _extent(node.meta["val"])
            if not any(map(statically_known_true, (high <= start, end <= low))):
                return True
    return False


def _extent(x: Any) -> tuple[Any, Any]:
    end = compute_required_storage_length(x.shape, x.stride(), x.storage_offset())
    return x.storage_offset() * x.itemsize, end * x.itemsize


def _accumulate(graph: Graph, total: Node, term: _Term) -> None:
    for op, *args in term.views:
        total = graph_call_function(graph, op, total, *args)
    call = graph_call_function(graph, term.op, total, *term.args, **term.kwargs)
    if traced := term.node.meta.get("eager_input_vals"):
        args = traced[0][len(term.node.args) - len(term.args) :]
        call.meta["eager_input_vals"] = (total.meta["val"], *args), traced[1]
    for key in ("stack_trace", "from_node", "custom"):
        if key in term.node.meta:
            call.meta[key] = term.node.meta[key]
    counters["inductor"]["accumulate_in_place"] += 1


def _replace(graph: Graph, found: _Sum, result: Node) -> None:
    found.root.replace_all_uses_with(result)
    for node in found.parts:
        if not node.users:  # its size may still be read
            graph.erase_node(node)


def _accumulate_into_input(graph: Graph, store: Node, found: _Sum) -> None:
    total: Any = store.args[0]
    for term in found.terms:
        with graph.inserting_before(term.node):
            _accumulate(graph, total, term)
    others = [node for node in found.others if node is not total]
    with graph.inserting_before(found.root):
        # A reader of the sum must not get an alias of the input.
        result = graph_call_function(graph, aten.clone.default, total)
        for node in others:
            result = graph_call_function(graph, aten.add.Tensor, result, node)
    _replace(graph, found, result)
    if store.args[1] is result and not others:
        store.replace_all_uses_with(total)
        graph.erase_node(store)
        if not result.users:
            graph.erase_node(result)


def _accumulate_into_addend(graph: Graph, node: Node) -> None:
    """`node` is a call of a custom op that has an accumulating form."""
    if len(node.users) != 1 or not _has_one_use(node):
        return
    (root,) = node.users
    operands = _addends(root) if root.target is aten.add.Tensor else None
    if operands is None:
        return
    (total,) = (operand for operand in operands if operand is not node)
    layout = total.meta["val"]
    term = _computed_by(node, layout, ())
    if term is None or not _has_strides(layout, root.meta["val"]):
        return

    names = [argument.name for argument in term.op._schema.arguments[1:]]

    def named(args: Sequence[Any], kwargs: Any, total: Any) -> dict[str, Any]:
        bases = {
            f"_{accumulate.TOTAL}_base_index": 0,
            "_all_bases": immutable_list([total]),
        }
        return {**dict(zip(names, args)), **kwargs, **bases}

    hop = torch.ops.higher_order.auto_functionalized_v2
    with graph.inserting_before(root):
        kwargs = named(node.args, node.kwargs, total)
        call = graph_call_function(graph, hop, term.op, **kwargs)
        result = graph_call_function(graph, operator.getitem, call, 1)
    if traced := node.meta.get("eager_input_vals"):
        call.meta["eager_input_vals"] = (term.op,), named(traced[0], traced[1], layout)
    root.replace_all_uses_with(result)
    graph.erase_node(root)
    graph.erase_node(node)
    counters["inductor"]["accumulate_in_place"] += 1


def accumulate_in_place(graph: Graph) -> None:
    """See Note [Accumulating in place]. The graph must be functional, but for copy_."""
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        total = store.args[0]
        found = _sum_into_input(total) if total.op == "placeholder" else None
        if not (found and found.terms and found.is_precise()):
            continue
        # A reader of the sum, such as as_strided, may depend on its strides.
        is_read = any(user is not store for user in found.root.users)
        if is_read and not _has_strides(found.root.meta["val"], total.meta["val"]):
            continue
        if not _is_read_through_alias(graph, total):
            _accumulate_into_input(graph, store, found)
    for node in reversed([n for n in graph.nodes if accumulate.find(n.target)]):
        _accumulate_into_addend(graph, node)
