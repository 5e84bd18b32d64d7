"""The tensors in which a compiled backward gets its dynamic sizes."""

from collections.abc import Iterable, Sequence

import torch


class SizeCarriers:
    """
    An int cannot be marked as dynamic, so each size goes to the graph as the width of
    an empty tensor. A backward has hundreds, and making them anew for each call takes
    longer than a small backward does. Only one backward is compiled at a time.
    """

    def __init__(self, used: Iterable[int]) -> None:
        self.used = sorted(used)
        self._sizes = [0] * len(self.used)
        self._carriers: list[torch.Tensor | int] = [0] * len(self.used)

    def wrap(self, sizes: Sequence[int]) -> list[torch.Tensor | int]:
        for position, index in enumerate(self.used):
            if (size := sizes[index]) != self._sizes[position]:
                self._carriers[position] = _carry(size, self._carriers[position])
                self._sizes[position] = size
        return self._carriers.copy()


def _carry(size: int, last: torch.Tensor | int) -> torch.Tensor | int:
    if size <= 0:  # no tensor has a negative size
        return size
    if isinstance(last, torch.Tensor):
        return last.resize_(0, size)
    with torch.inference_mode(False):  # or it could not be resized later
        carrier = torch.empty(0, size)
    torch._dynamo.maybe_mark_dynamic(carrier, 1)
    return carrier
