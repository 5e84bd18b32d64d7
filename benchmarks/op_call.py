"""A custom_op's call in an Inductor graph, over the same kernel through Library.impl."""

import statistics
import time
import timeit
from collections.abc import Callable

import torch
from torch import Tensor


CALLS, TURNS = 20, 100


def kernel(x: Tensor, y: Tensor) -> Tensor:
    return x * y


defined = torch.library.custom_op("op_call::defined", kernel, mutates_args=())
defined.register_fake(lambda x, y: torch.empty_like(x))

library = torch.library.Library("op_call", "FRAGMENT")
library.define("by_hand(Tensor x, Tensor y) -> Tensor")
library.impl("by_hand", kernel, "CPU")
library.impl("by_hand", lambda x, y: torch.empty_like(x), "Meta")


def timer(op: Callable[[Tensor, Tensor], Tensor]) -> timeit.Timer:
    @torch.compile(fullgraph=True)
    def chain(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(CALLS):
            x = op(x, y)
        return x

    x, y = torch.ones(8), torch.ones(8)
    chain(x, y)
    return timeit.Timer(lambda: chain(x, y), timer=time.process_time)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, second = timer(defined), timer(torch.ops.op_call.by_hand.default)
    ratio = statistics.median(
        first.timeit(10) / second.timeit(10) for _ in range(TURNS)
    )
    print(f"custom_op over Library.impl: {ratio:.2f}")
