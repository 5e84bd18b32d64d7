"""Lets the transforms of torch.func see what a traced autograd.Function saves."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor


class TransformedSaves:
    """
    The saved values of one call of autograd_function_apply.

    Its forward runs once, below all transforms, and saves the tensors of that level. Each
    transform then calls setup_context with its own wrappers of the inputs and outputs, and
    its backward has to use those. So any other saved tensor becomes an extra output.
    """

    def __init__(self) -> None:
        self.num_outputs = 0
        # For each saved value, its place among the inputs and outputs if it is a tensor.
        self._places: list[int | None] = []

    def extend(
        self, inputs: Sequence[Any], outputs: Sequence[Any], saved: Iterable[Any]
    ) -> tuple[Any, ...]:
        """Returns the outputs of the forward, followed by the extra ones."""
        self.num_outputs = len(outputs)
        values = [*inputs, *outputs]
        places = {id(x): i for i, x in enumerate(values)}
        for x in saved:
            if isinstance(x, Tensor) and id(x) not in places:
                places[id(x)] = len(values)
                values.append(x)
            self._places.append(places[id(x)] if isinstance(x, Tensor) else None)
        return tuple(values[len(inputs) :])

    def save(self, ctx: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        # As in eager, a tensor that is only saved has no history.
        extra = (x.detach() for x in outputs[self.num_outputs :])
        values = [*inputs, *outputs[: self.num_outputs], *extra]
        ctx.save_for_backward(*(values[i] for i in self._places if i is not None))

    def backward_args(
        self, ctx: Any, grads: Sequence[Any], saved: Iterable[Any]
    ) -> list[Any]:
        tensors, pairs = iter(ctx.saved_tensors), zip(self._places, saved)
        saved = (x if place is None else next(tensors) for place, x in pairs)
        return [*grads[: self.num_outputs], *saved]
