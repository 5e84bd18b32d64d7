"""
A subclass of DDP's C++ reducer that compiled autograd can call from Python.

Note [DDP under compiled autograd]
The reducer learns that a gradient is ready from a C++ hook on the parameter's
AccumulateGrad node. A compiled backward cannot call that hook. The capture raises when
it reaches the hook, unless the reducer was built with use_python_reducer=True, in which
case it skips the hook.

That argument has no other effect, so DDP always sets it. A compiled backward then calls
_autograd_hook() itself, for each parameter that index_of() knows. An eager backward
still runs the C++ hook.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, get_origin

import torch
import torch.distributed as dist


class Reducer(dist.Reducer):
    # Whether the user asked for the Python reducer, and DDP uses this one instead.
    is_stand_in = False
    has_mixed_precision = False

    def __init__(
        self, params: list[torch.Tensor], buckets: list[list[int]], *args: Any
    ) -> None:
        super().__init__(params, buckets, *args)
        self.params, self._initial_buckets = params, buckets
        self._hooked = {id(p): (i, p.dtype, p.device) for i, p in enumerate(params)}
        # The size limits of the buckets, if they are rebuilt after the first iteration.
        self.rebuilt_limits: list[int] = []
        self._last_ends: tuple[Sequence[int], set[int]] = (), set()

    def _remove_autograd_hooks(self) -> None:
        super()._remove_autograd_hooks()
        self._hooked.clear()

    def index_of(self, param: torch.Tensor) -> int | None:
        """Returns the parameter's index, or None if it does not have the C++ hook."""
        index, dtype, device = self._hooked.get(id(param), (None, None, None))
        # Changing the dtype or device of .data creates a new node, without the hook.
        return index if (dtype, device) == (param.dtype, param.device) else None

    def bucket_ends(self, order: Sequence[int]) -> set[int]:
        """
        Returns the indices of the parameters that complete a bucket, before or after
        the buckets are rebuilt, if gradients arrive in `order`. The C++ reducer exposes
        its buckets only by copying all of them.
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


def _is_annotated_with_tuple(hook: Callable[..., Any]) -> bool:
    annotation = inspect.signature(hook).parameters["bucket"].annotation
    return (get_origin(annotation) or annotation) is tuple


def _takes_gradient_tuple(hook: Callable[..., Any]) -> bool:
    """
    Whether a communication hook takes the Python reducer's (grad, param) in place of a
    GradBucket.
    """
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    take_both = default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook
    return hook in take_both or _is_annotated_with_tuple(hook)
