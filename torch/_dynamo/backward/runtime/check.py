"""
Compares a compiled segment with its uncompiled graph, and times the two.

Note [Checking a compiled segment]
The uncompiled graph runs first, on stand-ins for the leaves that have copies of their
.grad. That is safe only if accumulation is all that the segment changes. So with check=True
every other node that has an effect is a step: all code that is not PyTorch's, and each op
that mutates or draws random numbers. Nothing of that runs twice.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.effects import has_effects
from torch._ops import OperatorBase, OpOverload
from torch.fx import GraphModule, Node

from ..graph import nodes
from ..report import Row


def cannot_run_twice(node: Node, gm: GraphModule) -> bool:
    """`gm` has the subgraphs that the node refers to."""
    op = node.target
    if nodes.is_foreign(node) or node.meta.get("is_region"):
        return True
    if isinstance(op, OpOverload):
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return is_random or op._schema.is_mutable or has_effects(op)
    if not isinstance(op, OperatorBase):
        return False
    names = [str(s.target) for s in node.all_input_nodes if s.op == "get_attr"]
    bodies = [body for name, body in gm.named_children() if name in names]
    inside = ((n, body) for body in bodies for n in body.graph.nodes)  # type: ignore[union-attr]
    return not bodies or any(cannot_run_twice(*pair) for pair in inside)  # type: ignore[arg-type]


def run_both(
    gm: GraphModule, compiled: Callable[[], Any], args: Sequence[Any], row: Row
) -> tuple[Any, bool]:
    """
    Returns the segment's results, and whether the two agreed. If not, the results and each
    .grad are those of the uncompiled graph. `compiled` is called with `args` bound.
    """
    inputs, *rest = args
    places = {node.args[0].args[1] for node in nodes.accumulations(gm.graph)}
    leaves = [inputs[place] for place in places]
    old_grads = [leaf.grad for leaf in leaves]
    twins = list(map(_twin_of, leaves))
    pairs = [*zip(leaves, twins), *zip(old_grads, (twin.grad for twin in twins))]
    # The backward of an RNN overwrites the workspace that its forward has saved.
    pairs += ((t, t.clone()) for t in inputs if t.dtype is torch.uint8)
    stand_ins = {id(real): twin for real, twin in pairs}
    eps = max(_eps(t.dtype) for t in inputs)

    devices = {t.device for t in inputs}
    start = _clock(devices)
    expected = gm.forward([stand_ins.get(id(t), t) for t in inputs], *rest)
    middle, compiling = _clock(devices), row.compile_seconds
    actual = compiled()
    seconds = _clock(devices) - middle - (row.compile_seconds - compiling)
    row.timings[id(gm)] = seconds, middle - start

    ours = pytree.tree_leaves((actual, [leaf.grad for leaf in leaves]))
    theirs = pytree.tree_leaves((expected, [twin.grad for twin in twins]))
    if _agree(ours, theirs, eps):
        return actual, True
    for leaf, old, twin in zip(leaves, old_grads, twins):
        # In place, as .grad may be a view of a bucket.
        leaf.grad = twin.grad if old is None else old.copy_(twin.grad)
    grads = {id(twin.grad): leaf.grad for leaf, twin in zip(leaves, twins)}
    return pytree.tree_map(lambda x: grads.get(id(x), x), expected), False


def _twin_of(leaf: Tensor) -> Tensor:
    twin = leaf.detach().requires_grad_()
    twin.grad_dtype = leaf.grad_dtype
    twin.grad = None if leaf.grad is None else leaf.grad.clone()
    return twin


def _clock(devices: set[torch.device]) -> float:
    for device in devices:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
    return time.perf_counter()


def _eps(dtype: torch.dtype) -> float:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(dtype).eps if is_inexact else 0.0


def _agree(actual: Sequence[Any], expected: Sequence[Any], eps: float) -> bool:
    """`eps` is that of the least precise dtype among the inputs."""
    if len(actual) != len(expected):
        return False
    errors: list[tuple[float, float]] = []
    for a, b in zip(actual, expected):
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            if type(a) is not type(b) or a != b:
                return False
        elif (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        elif b.numel() and b.layout == torch.strided and not b.is_meta:
            eps = max(eps, _eps(b.dtype))
            # A fused kernel computes in float32, and may not overflow where eager does.
            is_finite, dtype = b.isfinite(), torch.promote_types(b.dtype, torch.float32)
            a, b = (t.where(is_finite, 0).to(dtype) for t in (a, b))
            errors.append((_rms(a - b), _rms(b)))
    # A gradient that is zero in theory, like a bias before a norm, is all rounding error.
    # Its error is of the size of the other gradients' errors.
    noise = min(256 * eps, eps**0.5) * max((size for _, size in errors), default=0.0)
    return all(error <= 2 * eps**0.5 * size + noise for error, size in errors)


def _rms(x: Tensor) -> float:
    largest = x.abs().max().item()  # so that no square overflows
    return largest and largest * (x / largest).abs().square().mean().sqrt().item()
