"""Describes an autograd graph, in order to recognize it and to say how it has changed."""

import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..graph.nodes import is_leaf


class Snapshot:
    """It holds most of what the engine's cache key holds, and keeps no tensor alive."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.names = tuple(node.name() for node in nodes)
        self._numbers = [_numbers_of(node) for node in nodes]
        self._sizes = [_sizes_of(node) for node in nodes]
        self._has_grad = {
            i: node.variable.grad is not None
            for i, node in enumerate(nodes)
            if is_leaf(node)
        }
        parameters = frozenset(leaves_of(nodes, torch.nn.Parameter))
        # Equal for graphs that differ only in their sizes, dtypes, hooks and .grad.
        self.key = hash((self.names, *self._numbers, parameters))
        self.grads_key = hash(tuple(self._has_grad.values()))
        self.sizes_key = hash(tuple(self._sizes))

    def change_from(self, old: "Snapshot", nodes: Sequence[Any]) -> str:
        """`nodes` are those that this was made from."""
        changes = self._changes(old, nodes)
        return next(changes, "its hooks or the layout of a tensor changed")

    def _changes(self, old: "Snapshot", nodes: Sequence[Any]) -> Iterator[str]:
        for was, now in zip((*old.names, "nothing"), (*self.names, "nothing")):
            if was != now:
                yield f"it has {now} where an earlier graph had {was}"
        for name, before, after in zip(self.names, old._numbers, self._numbers):
            for (key, was), (_, now) in zip(before, after):
                if was != now:
                    yield f"the {key} of {name} went from {was} to {now}"
        for i, now in self._has_grad.items():
            if old._has_grad[i] != now:
                change = "None to a tensor" if now else "a tensor to None"
                leaf = f"{_name_of(nodes[i].variable)}, {_text(self._sizes[i])},"
                yield f"the .grad of {leaf} went from {change}"
        for name, was, now in zip(self.names, old._sizes, self._sizes):
            if was != now:
                yield f"the gradient for {name} went from {_text(was)} to {_text(now)}"


def leaves_of(nodes: Sequence[Any], kind: type = torch.Tensor) -> set[StorageWeakRef]:
    # A weak reference to the tensor itself would make swap_tensors raise.
    leaves = (node.variable for node in nodes if is_leaf(node))
    return {
        StorageWeakRef(leaf.untyped_storage())
        for leaf in leaves
        if isinstance(leaf, kind) and torch._C._has_storage(leaf)
    }


@functools.lru_cache(maxsize=1024)
def _constants(kind: type) -> list[str]:
    """Returns the _saved_* attributes of a node type, except tensors and sizes."""
    names = [n for n in dir(kind) if n.startswith("_saved_") and "_sym_" not in n]
    return [name for name in names if not hasattr(kind, f"_raw{name}")]


def _numbers_of(node: Any) -> tuple[tuple[str, str], ...]:
    if hasattr(node, "_forward_cls"):
        return (("class id", str(node._compiled_autograd_key()[0])),)
    return tuple(
        (name.removeprefix("_saved_"), repr(getattr(node, name)))
        for name in _constants(type(node))
    )


def _sizes_of(node: Any) -> tuple[Any, ...]:
    return tuple(
        (meta.dtype, () if meta.is_nested_tensor else tuple(meta.shape))
        for meta in node._input_metadata
    )


def _name_of(leaf: torch.Tensor) -> str:
    """A parameter does not know its name, but its module has it in a dict."""
    is_parameter = isinstance(leaf, torch.nn.Parameter)
    for holder in gc.get_referrers(leaf) if is_parameter else ():
        for name, value in list(holder.items()) if type(holder) is dict else ():
            if value is leaf and isinstance(name, str):
                return f"the parameter {name}"
    return "a leaf"


def _text(sizes: tuple[Any, ...]) -> str:
    texts = (f"{dtype}{list(size)}".removeprefix("torch.") for dtype, size in sizes)
    return ", ".join(texts)
