"""
DDP's C++ reducer, with what compiled autograd needs to drive it.

Note [DDP under compiled autograd]
The reducer learns that a gradient is ready from a C++ hook on the parameter's
AccumulateGrad node. A compiled backward cannot call that hook. It refuses the graph,
unless the reducer was built with use_python_reducer=True, and then it skips the hook.

That argument does nothing else, so it is always set, and a compiled backward makes the
calls itself, for the parameters that index_of() knows. An eager backward still runs the hook.
"""

import dis
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


class Reducer(dist.Reducer):
    # Whether it stands in for the Python reducer, which the user had asked for.
    is_stand_in = False
    has_mixed_precision = False

    def __init__(
        self, params: list[torch.Tensor], buckets: list[list[int]], *args: Any
    ) -> None:
        super().__init__(params, buckets, *args)
        self.params, self._initial_buckets = params, buckets
        self._hooked = {id(p): (i, p.dtype, p.device) for i, p in enumerate(params)}
        # The sizes of the buckets that it makes after the first step, if it does.
        self.rebuilt_limits: list[int] = []
        self._last_ends: tuple[Sequence[int], set[int]] = (), set()

    def _remove_autograd_hooks(self) -> None:
        super()._remove_autograd_hooks()
        self._hooked.clear()

    def index_of(self, param: torch.Tensor) -> int | None:
        """None if an eager backward would not run the hook for it."""
        index, dtype, device = self._hooked.get(id(param), (None, None, None))
        # A parameter whose .data changes its type gets a new node, without the hook.
        return index if (dtype, device) == (param.dtype, param.device) else None

    def bucket_ends(self, order: Sequence[int]) -> set[int]:
        """
        The parameters that complete a bucket, now or after the rebuild, if their gradients
        come in this order. The reducer itself only tells by copying all buckets.
        """
        if order != self._last_ends[0]:
            position = {index: i for i, index in enumerate(order)}
            ends = {
                max(position.get(index, -1) for index in bucket)
                for bucket in self._initial_buckets
            }
            if self.rebuilt_limits:
                params = [self.params[index] for index in order]
                buckets, _ = dist._compute_bucket_assignment_by_size(
                    params, self.rebuilt_limits
                )
                ends.update(map(max, buckets))
            self._last_ends = order, {order[i] for i in ends if i >= 0}
        return self._last_ends[1]


def _takes_gradient_tuple(hook: Callable[..., Any]) -> bool:
    """
    The Python reducer gives a communication hook (grad, param) in place of a GradBucket.
    Hooks have no way to declare that they expect it, but those that do take it apart.
    """
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    if hook in (default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook):
        return True
    code = getattr(inspect.unwrap(hook), "__code__", None)
    uses = itertools.pairwise(dis.get_instructions(code) if code else ())
    return any(
        load.argval == "bucket"
        and use.opname in ("UNPACK_SEQUENCE", "LOAD_CONST", "LOAD_SMALL_INT")
        for load, use in uses
    )
