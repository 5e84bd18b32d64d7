"""
Differentiates a higher order op by running its forward again, under autograd.

Note [Running the forward of a higher order op again]
The backward of cond, while_loop and their kin runs a traced graph, which computes a subgraph
again and then its gradient. Where that graph would be wrong, an eager call runs the op's dense
kernel on the saved inputs, with the forward's random numbers, and lets autograd record it. The
dense kernel reads values, so a traced call cannot do that, and raises.

The graph is wrong if the subgraph is random, since it draws new numbers.

It is also wrong under create_graph=True. Its saved results are detached, and it no longer says
what had a backward function of its own, so its derivative would lack terms.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    _infer_device_type,
    get_device_states,
    set_device_states,
)


def _is_traced(values: Sequence[Any]) -> bool:
    return _get_current_dispatch_mode() is not None or any(map(is_fake, values))


def _requires_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _random_states(inputs: Sequence[Any]) -> tuple[list[int], list[Tensor]]:
    devices, states = get_device_states(*inputs)
    return devices, [torch.get_rng_state(), *states]


class _Forward:
    def __init__(self, dense: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._dense, self._kind = dense, _infer_device_type(*inputs)
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(x.device.type for x in inputs if _requires_grad(x))}
            if torch.amp.is_autocast_available(kind)
        ]
        self._devices, self._states = _random_states(inputs)

    def has_drawn(self, inputs: Sequence[Any]) -> bool:
        return not all(map(torch.equal, self._states, _random_states(inputs)[1]))

    def _run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with contextlib.ExitStack() as stack:
            for settings in self._autocast:
                stack.enter_context(torch.autocast(*settings, cache_enabled=False))
            fork = torch.random.fork_rng(self._devices, device_type=self._kind)
            stack.enter_context(fork)
            torch.set_rng_state(self._states[0])
            set_device_states(self._devices, self._states[1:], device_type=self._kind)
            results = self._dense(*inputs)
        return results if isinstance(results, (tuple, list)) else (results,)

    def grads(self, inputs: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # One input may have been computed from another. Only this op's part counts.
            inputs = [x.view_as(x) if _requires_grad(x) else x for x in inputs]
            pairs = [x for x in zip(self._run(inputs), grads) if _requires_grad(x[0])]
            found = torch.autograd.grad(
                [result for result, _ in pairs],
                list(filter(_requires_grad, inputs)),
                [grad for _, grad in pairs],
                create_graph=create_graph,
                materialize_grads=True,
            )
        remaining = iter(found)
        return [next(remaining) if _requires_grad(x) else None for x in inputs]


def _rerun(ctx: Any, inputs: Sequence[Any], grads: Sequence[Any]) -> tuple[Any, ...]:
    others = len(ctx.needs_input_grad) - len(inputs)
    return *[None] * others, *ctx._forward.grads(inputs, grads)


class NotDifferentiable(torch.autograd.Function):
    """Has an edge to each operand, or the engine could skip it and not raise."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *operands: Any) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(
            "A second derivative of a higher order op, such as cond, cannot be traced. "
            "Take it outside the compiled function."
        )


def _differentiable(ctx: Any, backward: Any, inputs: Any, grads: Any) -> Any:
    if ctx._forward is not None and not _is_traced(grads):
        return _rerun(ctx, inputs, grads)
    with torch.no_grad():
        results = backward(ctx, *grads)
    return tuple(
        x if x is None else NotDifferentiable.apply(x, *inputs, *grads) for x in results
    )


@contextlib.contextmanager
def recording(
    ctx: Any, dense: Callable[..., Any], inputs: Sequence[Any]
) -> Generator[None]:
    """Surrounds a Function's forward, which returns what dense(*inputs) would."""
    forward = ctx._forward = None if _is_traced(inputs) else _Forward(dense, inputs)
    yield
    ctx._draws_again = forward is not None and forward.has_drawn(inputs)


def with_rerun(inputs_of: Callable[[Any], Sequence[Any]]) -> Callable[..., Any]:
    """Decorates a Function's backward. inputs_of(ctx) are its forward's last arguments."""

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def wrapper(ctx: Any, *grads: Any) -> Any:
            if torch.is_grad_enabled():
                return _differentiable(ctx, backward, inputs_of(ctx), grads)
            if ctx._draws_again and not _is_traced(grads):
                return _rerun(ctx, inputs_of(ctx), grads)
            return backward(ctx, *grads)

        return wrapper

    return decorate


def _draws(gm: GraphModule, node: Node) -> bool:
    op = node.target
    if node.op == "get_attr":
        body = getattr(gm, str(op), None)
        return isinstance(body, GraphModule) and _depends_on_draw(body)
    if not isinstance(op, torch._ops.OpOverload):
        return False
    args = {arg.name: arg.default_value for arg in op._schema.arguments}
    args |= dict(zip(args, node.args)) | dict(node.kwargs)
    is_off = any(
        args.get(x) == 0 for x in ("dropout_p", "dropout", "train", "training")
    )
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off


def _depends_on_draw(gm: GraphModule, count: int | None = None) -> bool:
    needed = set(tree_leaves(gm.graph.output_node().args)[:count])
    for node in reversed(gm.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return any(_draws(gm, node) for node in gm.graph.nodes if node in needed)


def refuse_new_draws(
    ctx: Any, gm: GraphModule, count: int | None = None
) -> GraphModule:
    """
    Makes a backward graph raise when it runs, if the gradients depend on what it draws.
    They are its first `count` results, or all.
    """
    drew_nothing = ctx._forward is not None and not ctx._draws_again
    if drew_nothing or not _depends_on_draw(gm, count):
        return gm
    message = (
        "The gradient of a compiled higher order op, such as cond, depends on random "
        "numbers from inside it, which its backward cannot draw again. Draw them outside "
        "and pass them in, or call it from a function that has @torch.compiler.disable."
    )
    aten = torch.ops.aten
    options: Any = {"dtype": torch.bool, "device": torch.device("cpu")}
    with gm.graph.inserting_before(gm.graph.output_node()):
        false = gm.graph.call_function(aten.full.default, ([], False), options)
        gm.graph.call_function(aten._assert_async.msg, (false, message))
    gm.recompile()
    return gm
