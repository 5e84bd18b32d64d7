"""For tests of the strides with which ATen's kernels are called."""

import torch
import torch.utils._pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class BackwardKernels(TorchDispatchMode):
    """For each op that only a backward calls, records the strides of its last call."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.strides = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "backward" in op.__name__:
            tensors = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
            self.strides[op.__name__] = [
                [stride for size, stride in zip(t.shape, t.stride()) if size > 1]
                for t in tensors
            ]
        return op(*args, **(kwargs or {}))
