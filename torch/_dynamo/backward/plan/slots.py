"""Gives each value of a program a place in a list, and finds where it is last used."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule

from ..graph.nodes import read_of
from .split import Part


class Slots:
    """Assigns each input and node result of a graph an index in the list of values."""

    def __init__(self, root: GraphModule, graph: Graph) -> None:
        self.output = graph.output_node()
        used = [n for n in graph.nodes if n.users and n.op != "placeholder"]
        reads = {node: read for node in used if (read := read_of(node))}
        inputs = {node: i for node, (name, i) in reads.items() if name == "inputs"}
        self._inputs = sorted(set(inputs.values()))
        places = {index: slot for slot, index in enumerate(self._inputs)}
        self.of = {node: places[index] for node, index in inputs.items()}
        self._rest: list[Any] = []
        for node in used:
            if node not in reads:
                self.of[node] = len(places) + len(self._rest)
                is_attr = node.op == "get_attr"
                self._rest.append(
                    operator.attrgetter(node.target)(root) if is_attr else None
                )

    def take(self, inputs: list[Tensor]) -> list[Any]:
        """Returns the initial list of values. Clears `inputs`, as a boxed call does."""
        values = [*map(inputs.__getitem__, self._inputs), *self._rest]
        inputs.clear()
        return values


def last_uses(parts: Sequence[Part], slots: Slots) -> list[list[int]]:
    """Returns, for each part, the slots whose last use is in that part."""
    needed = set(map(slots.of.get, slots.output.all_input_nodes))
    last_uses = []
    for part in reversed(parts):
        taken = {slots.of[node] for node in part.args if node in slots.of}
        last_uses.append(sorted(taken - needed))
        needed |= taken
    return last_uses[::-1]
