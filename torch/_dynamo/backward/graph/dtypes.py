"""
Casts each gradient to the dtype that the eager engine would give it.

That dtype depends on two things that are not in the key of the C++ cache. One is the
grad_dtype of each leaf. The other is autocast around backward(), which can change the
output dtypes of an inlined AOTAutograd backward, because those outputs do not go
through validate_outputs. So each call checks both, and if it needs casts, runs a copy
of the graph that has them.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from ...external_utils import call_hook, cast_grad
from .nodes import accumulations, is_sum, Role


_T = TypeVar("_T")
_grad_dtype = operator.attrgetter("grad_dtype")


class ByDtypes(Generic[_T]):
    """Caches make(graph) for each combination of autocast and grad_dtypes."""

    def __init__(self, gm: GraphModule, make: Callable[[GraphModule], _T]) -> None:
        self._gm, self._make = gm, make
        self._leaves = [node.args[0].args[1] for node in accumulations(gm.graph)]
        self._has_aot_backward = any(
            "result_dtype" in node.meta for node in gm.graph.nodes
        )
        self._versions: dict[Any, _T] = {}
        self._captured_casts = False

    def get(self, inputs: Sequence[torch.Tensor], wanted: Sequence[Any]) -> _T:
        """
        `wanted` holds the tensors whose gradients the graph returns. The first call
        must be for the backward that was captured.
        """
        if self._leaves:
            leaves: Any = list(map(inputs.__getitem__, self._leaves))
            dtypes: Any = map(_grad_dtype, leaves)
        else:
            leaves = [t if getattr(t, "is_leaf", False) else None for t in wanted]
            dtypes = [t is not None and t.grad_dtype for t in leaves]
        autocast = self._has_aot_backward and torch._C._is_any_autocast_enabled()
        key = autocast, *dtypes
        version = self._versions.get(key)
        if version is None:
            casts = any(t is not None and t.grad_dtype != t.dtype for t in leaves)
            if not self._versions:
                self._captured_casts = casts
            as_captured = not (autocast or casts or self._captured_casts)
            gm = self._gm if as_captured else self._with_casts(autocast, leaves)
            version = self._versions[key] = self._make(gm)
        return version

    def _with_casts(self, autocast: bool, leaves: Sequence[Any]) -> GraphModule:
        graph = Graph()
        graph.output(graph.graph_copy(self._gm.graph, {}))
        if autocast:
            for node in [n for n in graph.nodes if "result_dtype" in n.meta]:
                cast = _cast(node, node.meta["result_dtype"])
                function_id = node.meta["origin"][0]
                for user in [u for u in node.users if u is not cast]:
                    if user.meta.get("origin", (None,))[0] != function_id or (
                        user.meta["call"] != node.meta["call"]
                    ):
                        user.replace_input_with(node, cast)

        output: Any = graph.output_node()
        grads = list(output.args[0])
        for node, leaf in zip(accumulations(graph), leaves):
            node.update_arg(2, self._give_dtype(node.args[2], leaf.grad_dtype))
        for i, (grad, leaf) in enumerate(zip(grads, leaves)):
            if leaf is not None:
                grads[i] = self._give_dtype(grad, leaf.grad_dtype)
        output.args = (grads,)
        gm = _LazyGraphModule(self._gm, graph, type(self._gm).__name__)
        gm.meta = copy.copy(self._gm.meta)
        return gm

    def _give_dtype(self, grad: Any, dtype: torch.dtype | None) -> Any:
        """Casts each term of a leaf's gradient to `dtype`, before any hook sees it."""
        if grad is None:
            return None
        if is_sum(grad):
            total = grad
            while is_sum(grad.args[0]):  # too deep for recursion
                grad.update_arg(1, self._give_dtype(grad.args[1], dtype))
                grad = grad.args[0]
            grad.args = tuple(self._give_dtype(term, dtype) for term in grad.args)
            return total
        if grad.target is call_hook:
            grad.update_arg(1, self._give_dtype(grad.args[1], dtype))
            return grad
        if grad.target is cast_grad:
            grad = grad.args[0]
        elif grad.target is operator.getitem:
            source, index = grad.args
            if source.target is call_hook:
                given = list(source.args[1])
                given[index] = self._give_dtype(given[index], dtype)
                source.update_arg(1, given)
                return grad
            if source.meta.get("role") is Role.VALIDATION:
                # The last field of the packed InputMetadata is the dtype to cast to.
                metadata = list(source.args[1])
                metadata[index] = (*metadata[index][:-1], None)
                source.update_arg(1, metadata)
        return grad if dtype is None else _cast(grad, dtype)


def _cast(grad: Node, dtype: torch.dtype) -> Node:
    with grad.graph.inserting_after(grad):
        cast = grad.graph.call_function(cast_grad, (grad, dtype))
    cast.meta["call"] = grad.meta["call"]
    return cast
