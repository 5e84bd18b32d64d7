"""
The op through which a compiled backward runs one of its eager steps.

See Note [Eager steps in a compiled backward]. Dynamo inlines this module.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.utils import clone_preserve_strides, GPU_ALIGN_BYTES
from torch._library.effects import EffectType
from torch.types import IntLikeType


class Layout(NamedTuple):
    size: Sequence[IntLikeType]
    stride: Sequence[IntLikeType]
    dtype: torch.dtype
    device: torch.device


def contiguous_layout(
    size: Sequence[IntLikeType], dtype: torch.dtype, device: torch.device
) -> Layout:
    stride: list[IntLikeType] = []
    step: IntLikeType = 1
    for length in reversed(size):
        stride.insert(0, step)
        step = step * length
    return Layout(size, stride, dtype, device)


def layout_like(grad: Tensor | None) -> Layout | None:
    return (
        None
        if grad is None
        else contiguous_layout(grad.size(), grad.dtype, grad.device)
    )


def saved_layout(meta_tensor: Tensor, device: torch.device) -> Layout:
    return Layout(meta_tensor.size(), meta_tensor.stride(), meta_tensor.dtype, device)


def call_step(
    index: int,
    args: Sequence[Tensor | None],
    after: Sequence[object],
    layouts: Sequence[Layout | None],
) -> list[Tensor | None]:
    """Runs a step once all of `after` is computed. It gives a result for each layout."""
    numbers: list[IntLikeType] = []
    kinds = []
    for layout in layouts:
        if layout is None:
            kinds.append("")
        else:
            numbers += [*layout.size, *layout.stride]
            kinds.append(f"{layout.dtype} {layout.device} {len(layout.size)}")
    tensors = [t for t in after if isinstance(t, Tensor) and t.layout == torch.strided]
    results = torch.ops.compiled_autograd.eager_step.default(
        index, list(args), tensors, ",".join(kinds), numbers
    )
    remaining = iter(results)
    return [None if layout is None else next(remaining) for layout in layouts]


# Takes the index of a step and its arguments, and gives its results. Only one backward
# is compiled at a time.
run_step: Callable[[int, Sequence[Tensor | None]], Sequence[Tensor | None]] | None = (
    None
)


@functools.lru_cache(256)
def _parse(kinds: str) -> list[tuple[torch.dtype, torch.device, int] | None]:
    parsed: list[Any] = []
    for kind in kinds.split(","):
        if kind:
            dtype, device, rank = kind.removeprefix("torch.").split()
            parsed.append((getattr(torch, dtype), torch.device(device), int(rank)))
        else:
            parsed.append(None)
    return parsed


def _layouts(kinds: str, numbers: Sequence[IntLikeType]) -> Iterator[Layout | None]:
    end = 0
    for kind in _parse(kinds):
        if kind is None:
            yield None
        else:
            dtype, device, rank = kind
            start, middle, end = end, end + rank, end + 2 * rank
            yield Layout(numbers[start:middle], numbers[middle:end], dtype, device)


def _allocate(layout: Layout) -> Tensor:
    size, stride, dtype, device = layout
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _conform(tensor: Tensor | None, layout: Layout) -> Tensor:
    """The graph was compiled for this layout, and for aligned memory."""
    if tensor is None:
        return _allocate(layout).zero_()
    size, stride, dtype, _ = layout
    if list(tensor.size()) != size:
        raise RuntimeError(
            f"Compiled autograd expected a tensor of size {size} from a checkpoint or a "
            f"hook, but got one of size {list(tensor.size())}."
        )
    if (
        tensor.layout != torch.strided
        or tensor.dtype != dtype
        or list(tensor.stride()) != stride
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        return _allocate(layout).copy_(tensor.to_dense())
    if tensor.data_ptr() % GPU_ALIGN_BYTES:
        return clone_preserve_strides(tensor)
    return tensor


def _eager_step(
    index: int,
    args: list[Tensor | None],
    after: list[Tensor],
    kinds: str,
    numbers: list[int],
) -> list[Tensor]:
    if run_step is None:
        raise RuntimeError("This graph can only run in the backward that captured it.")
    results = []
    for result, layout in zip(run_step(index, args), _layouts(kinds, numbers)):
        if layout is not None:
            results.append(_conform(result, layout))
        elif result is not None:
            raise RuntimeError(
                "Compiled autograd cannot take a tensor from a hook in place of an "
                "undefined gradient, in a backward that has checkpoints."
            )
    return results


def _fake_eager_step(
    index: int, args: Any, after: Any, kinds: str, numbers: list[IntLikeType]
) -> list[Tensor]:
    return [
        _allocate(layout) for layout in _layouts(kinds, numbers) if layout is not None
    ]


# Not a custom_op, whose results may not be aliases: a saved tensor often is a weight.
_library = torch.library.Library("compiled_autograd", "FRAGMENT")
_library.define(
    "eager_step(int index, Tensor?[] args, Tensor[] after, str kinds, SymInt[] numbers)"
    " -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)
_library.impl("eager_step", _eager_step, "CompositeExplicitAutograd")
_library.impl("eager_step", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(
    "compiled_autograd::eager_step", _fake_eager_step, lib=_library
)
torch.library._register_effectful_op(
    "compiled_autograd::eager_step", EffectType.ORDERED, lib=_library
)
