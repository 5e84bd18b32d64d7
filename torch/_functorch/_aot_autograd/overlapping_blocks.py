"""
Finds the overlaps that compute_overlapping_tensors misses.

For two blocks of one matrix, that function checks that a row of the later block ends
before the next row of the earlier one, but not that it starts after the previous one.
So it takes x[:2, :2] and x[1:, :2] to be disjoint.
"""

from collections.abc import Sequence

from torch import Tensor
from torch._higher_order_ops.aliased_args import holds, may_overlap, storage_extent


def find_overlapping_blocks(tensors: Sequence[Tensor]) -> set[int]:
    """The indices of the matrices that overlap another. All share one storage."""
    blocks = [(storage_extent(t), i, t) for i, t in enumerate(tensors) if t.dim() == 2]
    blocks.sort(key=lambda block: block[0][0])
    found: set[int] = set()
    for position, ((_, end), i, first) in enumerate(blocks):
        for (start, _), j, second in blocks[position + 1 :]:
            if holds(end <= start):
                break
            if may_overlap(first, second):
                found.update((i, j))
    return found
