"""
Splits the nodes of a captured backward into parts that run one after another.

Note [Segments and steps in a compiled backward]
A segment is a run of consecutive nodes that is passed to the compiler as one graph. It
holds built-in autograd nodes, and the hooks and Python backward functions that Dynamo
traces without a graph break. Segments with the same code are compiled once.

A step runs eagerly between segments, on real tensors and real Nones. It is either a
checkpoint's recomputation, which has to run the way its forward ran, or Python code
that Dynamo cannot trace. A segment is compiled when it is first called, so nothing
about the results of an earlier step has to be predicted.

A segment returns the gradients of its leaves, and they are stored in .grad right after
it. So its code does not depend on whether a leaf already has a .grad, and a step sees
every .grad that it would see in eager. The hooks that run after an accumulation are
delayed along with it, but never past another hook or Python backward. Python code in a
segment must not access .grad, and becomes a step if it does. See tracing.py.

DDP's reducer is notified of a gradient after that leaf's hooks. If that completes a
bucket, the reducer starts a collective. That must not be delayed past other Python code
either, because such code may issue collectives too, and a rank that runs eagerly issues
them all in eager's order.
"""

import dataclasses
import enum
import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, Node

from ..external_utils import (
    call_accumulate_grad,
    defer_accumulate_grad,
    FakeCompiledAutogradEngine,
    finish_accumulate_grad,
)
from .calls import is_formula, is_python, read_of, sees_accumulated_grad
from .ddp_steps import tell_reducers


class Kind(enum.Enum):
    SEGMENT = enum.auto()
    STEP = enum.auto()
    # A step that unpacks all the tensors that one checkpoint has saved.
    RECOMPUTATION = enum.auto()


@dataclasses.dataclass
class Part:
    kind: Kind
    nodes: list[Node]
    # The values that it takes from the graph's arguments and from earlier parts.
    args: list[Node] = dataclasses.field(default_factory=list)
    # The nodes in it that a later part or the graph's output uses.
    results: list[Node] = dataclasses.field(default_factory=list)


def working_copy(captured: Graph) -> Graph:
    """
    Returns a copy of the graph that is ready to be split. Each call_accumulate_grad
    becomes a defer_accumulate_grad and a finish_accumulate_grad, and the stub for final
    callbacks is removed.
    """
    graph = Graph()
    graph.output(graph.graph_copy(captured, {}))
    nodes: list[Any] = list(graph.nodes)
    for node in nodes:
        if node.target is FakeCompiledAutogradEngine._exec_final_callbacks_stub:
            graph.erase_node(node)
        elif node.target is call_accumulate_grad:
            variable, old, grad, _ = node.args
            node.target, node.args = defer_accumulate_grad, (variable, grad)
            with graph.inserting_after(node):
                store = graph.call_function(finish_accumulate_grad, (variable, node))
            store.meta["call"] = node.meta["call"]
            if old is not None and old.target is getattr:
                graph.erase_node(old)
    # Move each getitem next to its tuple, so that no split comes between them.
    for node in reversed(nodes):
        if node.target is operator.getitem and not read_of(node):
            node.meta["call"] = node.args[0].meta["call"]
            node.args[0].append(node)
    tell = None
    for node in computations(graph):
        if node.target is finish_accumulate_grad:
            with graph.inserting_after(node):
                tell = graph.call_function(tell_reducers, (node.args[0],))
        elif tell is not None and sees_accumulated_grad(node):
            node.append(tell)
        elif is_formula(node) or is_python(node):
            tell = None
    return graph


def computations(graph: Graph) -> list[Node]:
    """
    Returns the nodes to distribute among the parts. Reads of the graph's arguments are
    left out, because each part does its own.
    """
    skipped = ("placeholder", "get_attr", "output")
    return [n for n in graph.nodes if n.op not in skipped and not read_of(n)]


def split(
    nodes: Sequence[Node],
    steps: Container[Node],
    checkpoints: Mapping[Node, Hashable],
    cuts: Container[Node] = (),
    bucket_ends: Container[Node] = (),
) -> list[Part]:
    """
    Splits `nodes` into parts, in execution order. `checkpoints` maps each unpack hook
    that belongs to a checkpoint to that checkpoint.
    """
    saved = defaultdict(list)
    for node in nodes:
        if node in checkpoints:
            saved[checkpoints[node]].append(node)

    parts: list[Part] = []
    stretch: list[Node] = []
    stores: list[Node] = []
    has_waiting_hook = False

    def cut() -> None:
        nonlocal has_waiting_hook
        if any(is_formula(node) or is_python(node) for node in stretch):
            parts.append(Part(Kind.SEGMENT, stretch.copy()))
            stretch.clear()
        parts.extend(Part(Kind.STEP, [node]) for node in stretch + stores)
        stretch.clear()
        stores.clear()
        has_waiting_hook = False

    for node in nodes:
        if node in cuts:
            cut()
        if node in checkpoints:
            if checkpoints[node] in saved:
                cut()
                parts.append(Part(Kind.RECOMPUTATION, saved.pop(checkpoints[node])))
        elif sees_accumulated_grad(node):
            stores.append(node)
            has_waiting_hook |= is_python(node)
        elif node.target is tell_reducers:
            stores.append(node)
            has_waiting_hook |= node in bucket_ends
        elif node in steps or (node.target is operator.getitem and not stretch):
            cut()
            parts.append(Part(Kind.STEP, [node]))
        else:
            if has_waiting_hook and is_python(node):
                cut()
            stretch.append(node)
    cut()

    for part in parts:
        inside = set(part.nodes)
        sources = dict.fromkeys(s for n in part.nodes for s in n.all_input_nodes)
        part.args = [s for s in sources if s not in inside and s.op != "get_attr"]
        part.results = [n for n in part.nodes if not n.users.keys() <= inside]
    return parts
