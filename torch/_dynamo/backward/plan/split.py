"""
Splits the nodes of a captured backward into parts that run one after another.

Note [Segments and steps in a compiled backward]
Every captured backward runs as a program, which is a list of parts. A backward with no
reason to be split is a program of one segment.

A segment is a run of consecutive nodes that is passed to the compiler as one graph. It
holds built-in autograd nodes, their accumulation into .grad, and the hooks and Python
backward functions that Dynamo traces faithfully. Segments with the same code are
compiled once.

A step runs eagerly between segments, on real tensors and real Nones. It is a
checkpoint's recomputation, which has to run the way its forward ran, or any other Python
code. A segment is compiled when it is first called, so nothing about the results of an
earlier step has to be predicted. The parts keep the order of the nodes, so all Python
code sees the gradients that it would see in eager.

Only the calls to DDP's reducer wait, for the end of their segment. They never wait past a
hook, which might change a .grad that the reducer has taken. One that completes a bucket
starts a collective, and does not wait past a Python backward function either: that may
issue collectives too, and a rank that runs eagerly issues them all in eager's order.
"""

import dataclasses
import enum
import operator
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Mapping, Sequence

from torch.fx import Node

from ...external_utils import call_hook
from ..graph.nodes import is_formula, is_python, is_unpack


class Kind(enum.Enum):
    SEGMENT = enum.auto()
    STEP = enum.auto()
    # A step that unpacks all the tensors that one checkpoint has saved.
    RECOMPUTATION = enum.auto()
    # A step that tells DDP that the gradients of its `args` are ready.
    REDUCER = enum.auto()


@dataclasses.dataclass
class Part:
    kind: Kind
    nodes: list[Node]
    # The values that it takes from the graph's arguments and from earlier parts.
    args: list[Node] = dataclasses.field(default_factory=list)
    # The nodes in it that a later part or the graph's output uses.
    results: list[Node] = dataclasses.field(default_factory=list)


def split(
    nodes: Sequence[Node],
    steps: Container[Node],
    checkpoints: Mapping[Node, Hashable],
    cuts: Container[Node] = (),
    ready: Mapping[Node, Node] | None = None,
    bucket_ends: Collection[Node] = (),
) -> list[Part]:
    """
    Splits `nodes` into parts, in execution order. `checkpoints` maps each unpack hook
    that belongs to a checkpoint to that checkpoint.

    With DDP, `ready` maps the last node of each leaf to that leaf, and `bucket_ends`
    holds the leaves that may complete a bucket.
    """
    saved = defaultdict(list)
    for node in nodes:
        if node in checkpoints:
            saved[checkpoints[node]].append(node)

    parts: list[Part] = []
    stretch: list[Node] = []
    untold: list[Node] = []

    def cut() -> None:
        is_all = len(stretch) == len(nodes)
        if is_all or any(is_formula(node) or is_python(node) for node in stretch):
            parts.append(Part(Kind.SEGMENT, stretch.copy()))
        else:
            parts.extend(Part(Kind.STEP, [node]) for node in stretch)
        stretch.clear()
        if untold:
            parts.append(Part(Kind.REDUCER, [], untold.copy()))
            untold.clear()

    for node in nodes:
        if node in cuts:
            cut()
        if untold and is_python(node) and node not in checkpoints:
            is_hook = node.target is call_hook and not is_unpack(node)
            if is_hook or any(leaf in bucket_ends for leaf in untold):
                cut()
        if node in checkpoints:
            if checkpoints[node] in saved:
                cut()
                parts.append(Part(Kind.RECOMPUTATION, saved.pop(checkpoints[node])))
        elif node in steps or (node.target is operator.getitem and not stretch):
            cut()
            parts.append(Part(Kind.STEP, [node]))
        else:
            stretch.append(node)
        if ready and node in ready:
            untold.append(ready[node])
    cut()

    for part in parts:
        inside = set(part.nodes)
        sources = dict.fromkeys(s for n in part.nodes for s in n.all_input_nodes)
        part.args += [s for s in sources if s not in inside and s.op != "get_attr"]
        part.results = [n for n in part.nodes if not n.users.keys() <= inside]
    return parts
