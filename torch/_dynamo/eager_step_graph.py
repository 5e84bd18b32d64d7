"""
Takes the checkpoints out of a captured backward, and leaves calls of eager steps.

Note [Eager steps in a compiled backward]
A recomputation has to run as its forward ran, so Dynamo cannot trace it. Instead of a
graph break, it becomes a step: some nodes of the captured graph, which one opaque and
ordered op runs eagerly. For a non-reentrant checkpoint those are the unpack hooks of one
block, and the block's backward stays in the graph. For a reentrant one it is the backward
of CheckpointFunction.

A graph break also applies the side effects that are pending, which an op does not. So a
graph with steps must have none that a step could see. If it has any Python beside
the unpack hooks, then all hooks, Python backwards and accumulations of gradients go into
steps too, in their order, and what is left is pure.

Each step waits for every tensor that has been computed before it and is still needed.
That keeps a compiler from putting off the gradients of one block, and so holding on to
its activations, until the next has been recomputed. It also lets a hook update a weight.

The graph needs a tensor even where Python returns None for a gradient, so it gets zeros.
A gradient that stems from such zeros alone is None again when it leaves the graph.
"""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from . import eager_step_op
from .compiled_autograd import _accumulate_gradients, Op, ops
from .external_utils import (
    call_accumulate_grad,
    call_backward,
    call_hook,
    FakeCompiledAutogradEngine,
    materialize_grad,
    unwrap_maybe_dynamic_int,
)


class CannotSplit(Exception):
    """The graph has something that is only right with a graph break."""


@dataclasses.dataclass
class Step:
    # All of these are nodes of the captured graph.
    nodes: list[Node]
    args: list[Node]  # which the compiled graph computes
    results: list[Node]  # which the compiled graph uses


@dataclasses.dataclass(frozen=True)
class Saved:
    """A tensor that a non-reentrant checkpoint has saved."""

    block: int
    device: torch.device


def is_unpack(node: Node) -> bool:
    return node.target is call_hook and node.kwargs["hook_type"] == "unpack_hook"


def is_input(node: Node) -> bool:
    """Whether its value can be read from the arguments of the graph."""
    if node.target in (operator.getitem, unwrap_maybe_dynamic_int):
        return is_input(node.args[0])  # type: ignore[arg-type]
    return node.op == "placeholder"


class SplitGraph:
    def __init__(self, gm: GraphModule, saved: Mapping[int, Saved]) -> None:
        """`saved` is keyed by the index into the graph's packed_data."""
        nodes: list[Any] = list(gm.graph.nodes)
        self.saved = {
            n: saved[n.args[1].args[1]]
            for n in nodes
            if is_unpack(n) and n.args[1].args[1] in saved
        }
        self._hooks = next(n for n in nodes if n.name == "hooks")
        self._eager = self._choose_eager(nodes)
        self.steps: list[Step] = []
        # For a gradient in the graph, the results of steps that it stems from. It has no
        # entry if it stems from anything else.
        self.origins: dict[Node, frozenset[Node]] = {}

        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._pending: dict[Node, None] = {}
        self._since_step: list[Node] = []
        self._done: set[Node] = set()
        for node in nodes:
            if node in self._eager:
                if node not in self._done:
                    self._pending[node] = None
            else:
                self._keep(node)
        self.kept_inputs = self._drop_unused_inputs()
        self.module = GraphModule(gm, self._graph, type(gm).__name__)

    def _drop_unused_inputs(self) -> list[Any]:
        """The graph would guard on what only steps use, and keep it alive to its end."""
        for node in reversed(self._graph.nodes):
            if node.op != "placeholder" and is_input(node) and not node.users:
                self._graph.erase_node(node)
        reads = list(self._graph.find_nodes(op="placeholder")[0].users)
        kept = [node.args[1] for node in reads]
        for index, node in enumerate(reads):
            node.update_arg(1, index)
        return kept

    def _choose_eager(self, nodes: list[Node]) -> set[Node]:
        eager = set(self.saved)
        python = (call_backward, call_hook)
        if all(n.target not in python or is_unpack(n) for n in nodes):
            return eager
        for node in nodes:
            if node.target is operator.getitem:
                goes = node.args[0] in eager
            elif node.target is ops.get("validate_outputs"):
                grads: Any = node.args[0]
                goes = all(g is None or g in eager for g in grads) and any(grads)
            else:
                targets = (*python, call_accumulate_grad, materialize_grad)
                goes = node.target in targets and not is_unpack(node)
            if goes:
                eager.add(node)
        # What another hook unpacks for Python must be the real tensor, too.
        return eager | {n for n in nodes if is_unpack(n) and n.users.keys() <= eager}

    def _keep(self, node: Node) -> None:
        sources = node.all_input_nodes
        is_end = node.target is FakeCompiledAutogradEngine._exec_final_callbacks_stub
        if node.op == "call_function" and not (
            is_input(node) or is_unpack(node) or is_end
        ):
            uses_hook = any(self._hooks in s.all_input_nodes for s in sources)
            if uses_hook or (
                node.is_impure(False) and node.target is not call_accumulate_grad
            ):
                raise CannotSplit(f"{node.name} has a side effect")
        if self._pending and (is_end or any(s in self._pending for s in sources)):
            self._add_step()

        self._copies[node] = self._graph.node_copy(node, self._copy_of)
        self._done.add(node)
        if node.op == "call_function" and not is_input(node):
            self._since_step.append(node)
            if (origins := self._find_origins(node)) is not None:
                self.origins[node] = origins

    def _copy_of(self, node: Node) -> Node:
        if node not in self._copies:  # an input that is first read further down
            self._copies[node] = self._graph.node_copy(node, self._copy_of)
        return self._copies[node]

    def _add_step(self) -> None:
        # One recomputation gives all the tensors of a block.
        blocks = {self.saved[n].block for n in self._pending if n in self.saved}
        for node, saved in self.saved.items():
            if saved.block in blocks and node not in self._done:
                self._pending[node] = None
        nodes = list(self._pending)
        self._pending.clear()
        self._done.update(nodes)

        sources = (s for n in nodes for s in n.all_input_nodes)
        args = [
            s
            for s in dict.fromkeys(sources)
            if s not in self._eager and not is_input(s)
        ]
        results = [n for n in nodes if not n.users.keys() <= self._eager]
        after = [
            n
            for n in self._since_step
            if n.target is call_accumulate_grad or not n.users.keys() <= self._done
        ]
        self._since_step.clear()

        layouts = [self._layout(n) for n in results]
        copies = map_arg((args, after), self._copy_of)
        call = self._graph.call_function(
            eager_step_op.call_step, (len(self.steps), *copies, layouts)
        )
        for i, node in enumerate(results):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, i))
            if node not in self.saved:
                self.origins[node] = frozenset([node])
        self.steps.append(Step(nodes, args, results))

    def _layout(self, node: Any) -> Node | None:
        """A node that gives the layout of this value before its step has run."""

        def call(fn: Any, *args: Any) -> Node:
            return self._graph.call_function(fn, map_arg(args, self._copy_of))

        if node is None:
            return None
        if node not in self._eager:
            return call(eager_step_op.layout_like, node)
        if node in self.saved:
            return call(
                eager_step_op.saved_layout, node.args[1], self.saved[node].device
            )
        if node.target is call_hook and node.kwargs["hook_type"] == "tensor_pre_hook":
            return self._layout(node.args[1])
        if node.target is operator.getitem:
            source, index = node.args
            if source.target is call_hook:
                return self._layout(source.args[1][index])
            if source.target is ops.get("validate_outputs"):
                if (metadata := source.args[1][index]) is None:
                    return None
                (_, _, device, dtype, layout, _), size, is_subclass, grad_dtype = (
                    metadata
                )
                if not layout and not is_subclass and isinstance(size, list):
                    dtype = _dtype(dtype if grad_dtype is None else grad_dtype)
                    return call(eager_step_op.contiguous_layout, size, dtype, device)
        raise CannotSplit(f"the layout of {node.name} is not known")

    def _find_origins(self, node: Any) -> frozenset[Node] | None:
        """A built-in formula gives no gradient if it gets none."""
        if node.target is _accumulate_gradients:
            grads = node.args
        elif node.target is operator.getitem and isinstance(node.args[0].target, Op):
            source, index = node.args
            if source.target.is_custom_function:
                return None
            is_check = source.target is ops.get("validate_outputs")
            grads = [source.args[0][index]] if is_check else source.args[0]
        else:
            return None
        origins = [self.origins.get(grad) for grad in grads if grad is not None]
        return None if None in origins else frozenset().union(*origins)  # type: ignore[arg-type]


def _dtype(scalar_type: int) -> torch.dtype:
    return torch.ops.aten.empty.memory_format([0], dtype=scalar_type).dtype
