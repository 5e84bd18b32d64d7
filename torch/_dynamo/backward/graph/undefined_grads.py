"""
Materializes gradients that turn out to be None before a Python backward gets them.

The engine replaces a gradient with zeros if it is already undefined during the capture.
But whether a Python backward or a Node hook returns None is known only when the graph
runs, and that None propagates through the built-in nodes after it.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, Proxy

from ...external_utils import call_hook, materialize_grad
from .nodes import is_aot


class UndefinedGrads:
    def __init__(self) -> None:
        # Set once the graph has called Python code that may return None gradients.
        self.after_python = False
        # The size of each gradient. It may be dynamic, so it can contain graph nodes.
        self._sizes: dict[Node, Any] = {}

    def note_outputs(self, grads: Sequence[Proxy], metadata: Sequence[Any]) -> None:
        """Records sizes from validate_outputs' results and packed InputMetadata."""
        for grad, packed in zip(grads, metadata):
            if packed is not None and isinstance(packed[1], (list, tuple)):
                self._sizes[grad.node] = packed[1]

    def note_size(self, grad: Proxy, size: Sequence[Any]) -> None:
        """For a result of a compiled forward's step, which is not validated."""
        source: Any = grad.node.args[0] if grad.node.args else None
        if isinstance(source, Node) and "reason" in source.meta:
            self._sizes[grad.node] = size

    def note_sum(self, total: Proxy, *terms: Any) -> None:
        """Records the size of a sum of gradients, which is None only if all are."""
        sizes = [self._size(term) for term in terms if term is not None]
        if sizes and all(size is not None for size in sizes):
            self._sizes[total.node] = sizes[0]

    def materialize(self, grads: Sequence[Any], ctx: Any) -> Sequence[Any]:
        """Wraps each gradient that may be None in a call of materialize_grad."""
        # An inlined AOTAutograd backward takes no None, whatever its ctx says.
        if not self.after_python or not (ctx.materialize_grads or is_aot(ctx)):
            return grads
        result = []
        for grad, meta in zip(grads, ctx._input_metadata):
            if (size := self._size(grad)) is not None:
                args = grad, size, meta.dtype, meta.device
                grad = grad.tracer.create_proxy(
                    "call_function", materialize_grad, args, {}
                )
            result.append(grad)
        return tuple(result)

    def _size(self, grad: Any) -> Any:
        node = grad.node if isinstance(grad, Proxy) else grad
        if not isinstance(node, torch.fx.Node):
            return None
        # A hook may return what it was given, which is one gradient or a list of them.
        if node.target is call_hook:
            return self._size(node.args[1])
        source: Any = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, Node) and source.target is call_hook:
            given: Any = source.args[1]
            index: Any = node.args[1]
            return self._size(given[index]) if isinstance(given, Sequence) else None
        return self._sizes.get(node)
