"""Computes differentiable gradients. See Note [Higher derivatives of a compiled graph]."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._dynamo.utils import counters
from torch._higher_order_ops.rerun import NotDifferentiable
from torch.fx import Graph, GraphModule
from torch.fx.experimental._backward_state import BackwardState

from .calls import as_backward, Call, Source
from .linearity import only_copy
from .refusal import is_wanted, MissingInput, Unsupported
from .replay import drawing_from


log = logging.getLogger(__name__)


class _Derivative:
    """The gradients of the `wanted` inputs, from those of the `given` results."""

    def __init__(
        self, source: Source, wanted: Sequence[int], given: Sequence[int]
    ) -> None:
        self._source, self._wanted, self._given = source, wanted, given
        self._is_compiled, self._is_checked = True, False
        # Whether the next derivative would run a user's code for a node of the forward.
        self.shares_nodes = source.replay.has_hooks

        def derivative(*args: Any) -> Any:
            found, witnesses = self._compute(*args)
            _refuse_delayed_errors(found, args)
            return found, witnesses

        # FX would take it for an attribute of torch.
        derivative.__module__ = "double_backward"
        torch._dynamo.allow_in_graph(derivative)

        def backend(gm: GraphModule, inputs: Any) -> Any:
            self._is_checked = False
            return source.backend(gm, inputs)

        # A GraphModule has code of its own, and so its own cache and dynamic sizes.
        graph = Graph()
        count = len(source.is_tensor) + len(given)
        args = tuple(graph.placeholder(f"arg{i}") for i in range(count))
        graph.output(graph.call_function(derivative, args))
        forward = GraphModule({}, graph).forward
        self._compiled = torch._dynamo.optimize(backend, nopython=True)(forward)

    def _compute(self, *args: Any) -> Any:
        source, create_graph = self._source, torch.is_grad_enabled()
        count = len(source.is_tensor)
        inputs, grads = list(args[:count]), args[count:]
        with torch.enable_grad(), compiled_autograd._disable():
            # One input may have been computed from another. Only this graph's part counts.
            for i in self._wanted:
                inputs[i] = inputs[i].view_as(inputs[i])
            results, copies = source.replay(inputs)
            versions = [copy._version for copy in copies.values()]
            pairs = zip((results[i] for i in self._given), grads)
            pairs = [(result, grad) for result, grad in pairs if result.requires_grad]
            found = torch.autograd.grad(
                [result for result, _ in pairs],
                [inputs[i] for i in self._wanted],
                [grad for _, grad in pairs],
                create_graph=create_graph,
                allow_unused=True,
            )
        if versions != [copy._version for copy in copies.values()]:
            raise Unsupported("its forward and its backward write to the same input")
        shared = _nodes_between(results, inputs) & _nodes_between(found, inputs)
        self.shares_nodes |= not all(map(_is_built_in, shared))
        # Inductor numbers the random ops that are not dead, so all have to stay alive.
        results += copies.values()
        return found, _witnesses(results) if source.is_random else []

    def __call__(self, call: Call, inputs: list[Any], grads: list[Tensor]) -> Any:
        source, states = self._source, call.random_states
        args = [*inputs, *grads]
        for i in source.replay.floats:
            args[i] = args[i].item()
        with drawing_from(states) if source.is_random else contextlib.nullcontext():
            found, witnesses = self._run(args)
        if source.is_random and not self._is_checked:
            self._check(call, inputs, witnesses)
        return found

    def _run(self, args: list[Any]) -> Any:
        if self._is_compiled:
            try:
                with as_backward():
                    return self._compiled(*args)
            except (TorchDynamoException, FailOnRecompileLimitHit) as e:
                # An op may have no second derivative. Eager raises only if that is used.
                reason = str(e).partition("\n\n")[0]
                log.warning(
                    "A backward with create_graph=True runs eagerly: %s", reason
                )
                counters["aot_autograd"]["double_backward_eager"] += 1
                self._is_compiled = self._is_checked = False
        return self._compute(*args)

    def _check(self, call: Call, inputs: list[Any], witnesses: list[Tensor]) -> None:
        """
        A backend may draw random numbers in any order, and in another one for another
        graph. So once for each compile, the forward's own code is run for comparison.
        """
        source, metadata = self._source, self._source.replay.metadata
        if metadata.tokens:
            raise Unsupported("it has both random numbers and an op with an effect")
        args = [
            x.clone() if i in source.replay.mutated else x for i, x in enumerate(inputs)
        ]
        copies = [args[i] for i in source.replay.mutated]
        with drawing_from(call.random_states), torch.enable_grad():
            outputs = source.run(args)
        start = metadata.num_mutated_inp_runtime_indices
        ours = witnesses[start : start + len(outputs)]
        ours += witnesses[len(witnesses) - len(copies) :]
        for a, b in zip(ours, [*outputs, *copies]):
            if a is not None and not _is_close(a, b.detach()):
                raise Unsupported(
                    "its random numbers cannot be drawn again. With Inductor, set "
                    "torch._inductor.config.fallback_random = True"
                )
        self._is_checked = True


def _nodes_between(results: Sequence[Any], inputs: Sequence[Any]) -> set[Any]:
    ends = {None, *(x.grad_fn for x in inputs if isinstance(x, Tensor))}
    pending: list[Any] = [x.grad_fn for x in results if isinstance(x, Tensor)]
    nodes = set()
    while pending:
        if (node := pending.pop()) not in ends and node not in nodes:
            nodes.add(node)
            pending += (successor for successor, _ in node.next_functions)
    return nodes


def _is_built_in(node: Any) -> bool:
    return getattr(torch._C._functions, type(node).__name__, None) is type(node)


def _refuse_delayed_errors(results: Sequence[Any], inputs: Sequence[Any]) -> None:
    """
    The node with which once_differentiable raises leads to none of the inputs. A traced
    backward would never reach it, and would leave its term out.
    """
    for node in _nodes_between(results, inputs):
        if node.name() == "torch::autograd::Error":
            raise RuntimeError("A backward function is once_differentiable")
        if getattr(node, "_forward_cls", None) is NotDifferentiable:
            raise RuntimeError("The second derivative of control flow cannot be traced")


def _witnesses(results: Sequence[Any]) -> list[Any]:
    return [x.detach().clone() if isinstance(x, Tensor) else None for x in results]


def _is_close(a: Tensor, b: Tensor) -> bool:
    if not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
    # Other fusions round differently. Other random numbers change far more than that.
    tolerance = 10 * torch.finfo(a.dtype).eps ** 0.75
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm())


def _inputs_of(ctx: Any, call: Call) -> list[Any]:
    replay = call.source.replay
    if replay.is_merged:
        raise Unsupported("it mutates an input that shares memory with another")
    if any(info.mutates_metadata for info in replay.metadata.input_info):
        raise Unsupported("it changes the shape or the storage of an input")
    if call.source.is_random is not False and call.random_states is None:
        raise Unsupported("the state of its device's generator could not be read")
    inputs, overwritten = call.inputs()
    if any(isinstance(x, (BackwardState, torch.Generator)) for x in inputs):
        raise Unsupported("it registers a hook, or takes a Generator")
    tensors = [x for x, is_tensor in zip(inputs, call.source.is_tensor) if is_tensor]
    if any(x is None for x in tensors):
        raise MissingInput("is no longer alive")
    for x, (node, _) in zip(tensors, ctx.next_functions):
        if node is not None and x.is_leaf and not hasattr(node, "variable"):
            raise MissingInput("has been detached in place")
    if overwritten and overwritten & replay.needed(inputs):
        raise MissingInput("has been modified by an inplace operation")
    # What is differentiated later may save these, and they will be overwritten again.
    return [x.clone() if i in overwritten else x for i, x in enumerate(inputs)]


@torch._disable_dynamo
def _differentiate(ctx: Any, call: Call, grads: Sequence[Any]) -> tuple[Any, ...]:
    source = call.source
    inputs = _inputs_of(ctx, call)
    places = source.tensor_places
    edges = (
        (i, e) for i, e in zip(places, ctx.next_functions) if inputs[i].requires_grad
    )
    wanted = tuple(i for i, (node, _) in edges if node is not None and is_wanted(node))
    given = tuple(i for i in source.replay.differentiable if grads[i] is not None)
    found = {}
    if wanted and given:
        if (wanted, given) not in source.derivatives:
            source.derivatives[wanted, given] = _Derivative(source, wanted, given)
        derivative = source.derivatives[wanted, given]
        results = derivative(call, inputs, [grads[i] for i in given])
        may_split = torch.is_grad_enabled() and derivative.shares_nodes
        if may_split and (reason := source.why_not_linear(inputs)):
            results = only_copy(ctx, reason, results)
        found = dict(zip(wanted, results))
    ctx.saved_tensors  # noqa: B018  # raises as any backward does, if one is overwritten
    return tuple(map(found.get, range(len(inputs))))


def backward(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...] | None:
    """Returns the gradients for CompiledFunction.backward, unless its graph is to run."""
    call = ctx._call
    if call is None:
        return None
    try:
        is_partial = call.lacks(grads)
        if not (is_partial or torch.is_grad_enabled()):
            return None
        if torch._C._are_functorch_transforms_active():
            return None  # which raises
        try:
            return _differentiate(ctx, call, grads)
        except (Unsupported, NotImplementedError) as e:
            if is_partial:
                raise
            ctx._refusal = e.with_traceback(None)
            return None
    finally:
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            call.release()
