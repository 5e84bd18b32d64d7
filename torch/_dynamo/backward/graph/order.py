"""
Sorts a compiled autograd graph into the order in which the eager engine would run it.

The capture visits the autograd graph depth first. The eager engine runs the ready node
with the highest sequence number, which is the one that the forward created last. Hooks
can observe the difference. The eager order also keeps the nodes of one layer together,
so a layer's memory is freed before the next one starts, and equal layers give equal
code.

An AOTAutograd backward is a single node to the engine, but is inlined into the graph op
by op. The gradient of each of its leaves is accumulated as soon as it is computed, as
it would be if the forward had not been compiled. That changes the order of the leaves,
which their hooks can see, so it is done to a leaf with hooks only on request.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import _get_grad_fn_or_grad_acc
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ...external_utils import call_accumulate_grad, call_hook
from .nodes import is_sum


class EagerOrder:
    """
    Records which FX nodes belong to which autograd node, and sorts them in apply().

    A "call" is everything that the engine does for one autograd node: running its hooks
    and its backward function, and adding the results to the gradients of the next
    nodes. See nodes.py for what apply() puts in each node's meta.
    """

    def __init__(self) -> None:
        self._graph: Any = None
        self._last: Any = None
        self._names: list[str] = []
        # For each FX node, how many calls begin right after it.
        self._starts: Counter[Node] = Counter()
        # The storage of each leaf, and of each input of an inlined AOTAutograd
        # backward. None if it is not known.
        self._storages: dict[Node, StorageWeakRef | None] = {}
        self._inlined: set[int] = set()

    def begin(self, graph: Graph) -> None:
        """Called after the nodes that read the graph's arguments have been created."""
        self._graph = graph

    @property
    def has_begun(self) -> bool:
        return self._graph is not None

    def begin_call(self, name: str) -> None:
        if self.has_begun:
            self._names.append(name)
            self._starts[next(iter(reversed(self._graph.nodes)))] += 1

    def end(self) -> None:
        self._last = next(iter(reversed(self._graph.nodes)))

    def note_inlined(self) -> None:
        self._inlined.add(len(self._names) - 1)

    def note_tensor(self, node: Node, tensor: torch.Tensor | None) -> None:
        self._storages[node] = None
        if (
            isinstance(tensor, torch._subclasses.FakeTensor)
            and tensor.layout == torch.strided
        ):
            self._storages[node] = StorageWeakRef(tensor.untyped_storage())

    def apply(self, roots: Any, inputs: Any, hoists_hooks: bool) -> None:
        """Reorders the graph. `roots` and `inputs` are the engine's arguments."""
        calls: list[list[Node]] = [[] for _ in self._names]
        index = -1
        for node in self._graph.nodes:
            if index >= 0:
                calls[index].append(node)
            index += self._starts[node]
            if node is self._last:
                break
        end = self._last.next

        order = _eager_indices(roots, inputs, self._names)
        for position, index in enumerate(order):
            for node in calls[index]:
                node.meta["call"] = node.meta["node"] = position
        inlined = {i for i, index in enumerate(order) if index in self._inlined}
        calls = [calls[index] for index in order]
        _reorder_sums(calls)

        for node in itertools.chain.from_iterable(calls):
            end.prepend(node)
        for position in inlined:
            self._hoist_leaves(calls, position, hoists_hooks)

    def _hoist_leaves(
        self, calls: list[list[Node]], position: int, with_hooks: bool
    ) -> None:
        host = calls[position]
        last_reads = self._last_reads(host)
        hoisted: dict[Node, Node] = {}
        for leaf in itertools.islice(calls, position + 1, None):
            variable = next(
                (n.args[0] for n in leaf if n.target is call_accumulate_grad), None
            )
            has_hooks = any(n.target is call_hook for n in leaf)
            if not isinstance(variable, Node) or (has_hooks and not with_hooks):
                return
            sources = [s for n in leaf for s in n.all_input_nodes if s not in leaf]
            if has_hooks:  # a hook may update the leaf
                storage = self._storages.get(variable)
                keys = (storage, None) if storage else last_reads
                sources += [last_reads[key] for key in keys if key in last_reads]
            anchor = max(sources)
            if anchor.meta.get("call") != position:
                continue
            last = hoisted.get(anchor, anchor)
            for node in leaf:
                node.meta["call"] = position
                last.append(node)
                last = node
            hoisted[anchor] = last

    def _last_reads(self, nodes: list[Node]) -> dict[StorageWeakRef | None, Node]:
        views = {n: {self._storages[n]} for n in nodes if n in self._storages}
        last = {}
        for node in nodes:
            read = {s for source in node.all_input_nodes for s in views.get(source, ())}
            last.update(dict.fromkeys(read, node))
            if read and _may_return_view(node):
                views[node] = read
        return last


def _may_return_view(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return True
    return op is torch.ops.aten._unsafe_view.default or any(
        result.alias_info for result in op._schema.returns
    )


def _reorder_sums(calls: list[list[Node]]) -> None:
    """Moves the addition of each term of a gradient to the call that produces it."""
    sums = [node for call in calls for node in call if is_sum(node)]
    for call in calls:
        call[:] = [node for node in call if not is_sum(node)]
    partial = {node.args[0] for node in sums}
    for total in [node for node in sums if node not in partial]:
        chain: list[Any] = [total]
        while is_sum(chain[-1].args[0]):
            chain.append(chain[-1].args[0])
        chain.reverse()
        terms = [chain[0].args[0], *(node.args[1] for node in chain)]
        result, *rest = sorted(terms, key=lambda term: term.meta.get("call", 0))
        for node, term in zip(chain, rest):
            node.args, node.meta["call"] = (result, term), term.meta.get("call", 0)
            calls[node.meta["call"]].append(node)
            result = node


def node_of(tensor: Any) -> Any:
    with torch.inference_mode(False):
        return _get_grad_fn_or_grad_acc(tensor)


def reachable(roots: Sequence[Any]) -> list[Any]:
    """
    Returns the autograd nodes that are reachable from `roots`, breadth first. Roots
    that do not require grad are skipped, as the engine will raise for them.
    """
    valid = [root for root in roots if getattr(root, "requires_grad", True)]
    nodes = list(dict.fromkeys(map(node_of, valid)))
    seen = {None, *nodes}
    for node in nodes:
        for successor, _ in node.next_functions:
            if successor not in seen:
                seen.add(successor)
                nodes.append(successor)
    return nodes


def eager_order(roots: Any, inputs: Any) -> list[Any]:
    """Returns the nodes that the eager engine runs, in order. None is its GraphRoot."""
    return list(_walk(_edges(roots, inputs), _latest_first))


def _edges(roots: Any, inputs: Any) -> dict[Any, list[Any]]:
    edges: dict[Any, list[Any]] = {None: list(map(node_of, roots))}
    for node in reachable(roots):
        edges[node] = [n for n, _ in node.next_functions if n is not None]

    if inputs:
        needed = set(map(node_of, inputs))
        for node in reversed(list(_walk(edges, _last_first))):
            edges[node] = [n for n in edges[node] if n in needed]
            if edges[node]:
                needed.add(node)
    return edges


def _eager_indices(roots: Any, inputs: Any, names: Sequence[str]) -> list[int]:
    """
    Returns the indices of the captured calls, in the eager engine's order. The first is
    the engine's GraphRoot.
    """
    edges = _edges(roots, inputs)
    captured = {node: i for i, node in enumerate(_walk(edges, _last_first))}
    if [node.name() for node in captured if node is not None] != names[1:]:
        raise AssertionError("The capture did not walk the autograd graph depth first")
    return [captured[node] for node in _walk(edges, _latest_first)]


def _last_first(node: Any, arrival: int) -> tuple[int, int]:
    return 0, -arrival


def _latest_first(node: Any, arrival: int) -> tuple[int, int]:
    return -node._sequence_nr(), arrival


def _walk(
    edges: dict[Any, list[Any]], priority: Callable[[Any, int], tuple[int, int]]
) -> Iterator[Any]:
    """
    Yields the nodes in topological order, lowest `priority` first among the ready.
    """
    waits: dict[Any, int] = defaultdict(int)
    for node in itertools.chain.from_iterable(edges.values()):
        waits[node] += 1
    ready: list[Any] = [((0, 0), None)]
    arrivals = itertools.count()
    while ready:
        _, node = heapq.heappop(ready)
        yield node
        for successor in edges[node]:
            waits[successor] -= 1
            if not waits[successor]:
                heapq.heappush(ready, (priority(successor, next(arrivals)), successor))
