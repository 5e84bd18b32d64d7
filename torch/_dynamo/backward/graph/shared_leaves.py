"""
Adds each term of a shared leaf's gradient to .grad as soon as it is computed.

The engine sums the terms first. Within one segment Inductor takes that sum apart. See
Note [Accumulating in place]. But the two terms of a tied embedding lie at the two ends of
a backward, so the first would be a tensor of the weight's size that crosses every cut.

To add it early must not be observable. So no hook takes the sum, no code of the user's
runs between its terms, and no saved tensor shares memory with its .grad.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from . import nodes


_T = TypeVar("_T")


class BySharedLeaves(Generic[_T]):
    """Caches make(graph) for the graph as it is, and with early accumulation."""

    def __init__(self, gm: GraphModule, make: Callable[[GraphModule], _T]) -> None:
        self._gm, self._make = gm, make
        self._leaves = [node.args[0].args[1] for node, _ in _sums(gm.graph)]

    def get(self, inputs: Sequence[torch.Tensor], may_split: bool) -> _T:
        if may_split and self._leaves and self._is_hidden(inputs):
            return self._early
        return self._as_captured

    @functools.cached_property
    def _as_captured(self) -> _T:
        return self._make(self._gm)

    @functools.cached_property
    def _early(self) -> _T:
        graph = Graph()
        graph.output(graph.graph_copy(self._gm.graph, {}))
        for last, sums in list(_sums(graph)):
            for total in sums:
                term = total.args[0]
                with graph.inserting_before(term.next):
                    # A graph with hooks reads .grad right before each accumulation.
                    args = [
                        graph.node_copy(arg) if "call" in arg.meta else arg
                        for arg in last.args[:-2]
                    ]
                    early = graph.call_function(last.target, (*args, term, False))
                for node in early, *(arg for arg in args if "call" in arg.meta):
                    # It belongs to no autograd node, so DDP does not take the gradient yet.
                    node.meta = {"call": term.meta["call"]}
                early.meta["has_grad"] = True
                total.replace_all_uses_with(total.args[1])
                graph.erase_node(total)
        gm = _LazyGraphModule(self._gm, graph, type(self._gm).__name__)
        gm.meta = copy.copy(self._gm.meta)
        return self._make(gm)

    def _is_hidden(self, inputs: Sequence[torch.Tensor]) -> bool:
        grads: Any = [inputs[index].grad for index in self._leaves]
        if torch.is_grad_enabled() or not nodes.are_plain(grads):
            return False
        # In 16 bits, small terms would be lost against a large .grad.
        if any(grad.itemsize < 4 for grad in grads):
            return False
        saved = filter(torch._C._has_storage, map(inputs.__getitem__, self._saved))
        address = torch._C._storage_address  # type: ignore[attr-defined]
        return set(map(address, grads)).isdisjoint(map(address, saved))

    @functools.cached_property
    def _saved(self) -> list[int]:
        """The inputs that are read by anything but an accumulation."""
        accumulations = set(nodes.accumulations(self._gm.graph))
        return [
            node.args[1]
            for node in self._gm.graph.nodes
            if nodes.argument_of(node) == "inputs" and node.users.keys() - accumulations
        ]


def _sums(graph: Graph) -> Iterator[tuple[Any, list[Any]]]:
    """Yields each accumulation that may be done early, with its sums, first to last."""
    computed = [node for node in graph.nodes if "call" in node.meta]
    is_opaque = (nodes.is_foreign(n) or "reason" in n.meta for n in computed)
    # Between two nodes of one epoch, only PyTorch's own code runs.
    epoch = dict(zip(computed, itertools.accumulate(is_opaque)))
    for last in nodes.accumulations(graph):
        sums, total = [], last.args[-2]
        while last.meta["has_grad"] and isinstance(total, Node) and nodes.is_sum(total):
            if len(total.users) > 1 or epoch.get(total.args[0]) != epoch[last]:
                break
            sums.append(total)
            total = total.args[0]
        if sums:
            yield last, sums[::-1]
