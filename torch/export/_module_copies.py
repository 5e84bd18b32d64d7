"""
Copies and pickles an exported module with all of its state.

GraphModule rebuilds a copy from what its graph refers to, which drops hooks and turns
constants into buffers. It pickles only its code, and traces that again on loading,
which drops the calling convention and the metadata that a second export needs.
"""

import contextlib
import copy
import dataclasses
import functools
import operator
import pickle
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.graph import _PyTreeCodeGen
from torch.fx.graph_module import _without_method_overrides
from torch.fx.node import map_aggregate


# Other entries of node.meta hold fake tensors, or arbitrary objects from passes.
_PICKLED_META = ("custom", "nn_module_stack", "stack_trace", "torch_fn", "training")


class UnliftedCodeGen(_PyTreeCodeGen):
    """
    The codegen of an exported module's graph. It stays with the graph when a pass, such
    as quantization, moves the graph to a plain GraphModule.
    """

    def _reduce_module(self, module: GraphModule) -> tuple[Any, ...]:
        return reduce(module)


def restore(module: GraphModule, state: dict[str, Any]) -> None:
    """Initializes a module from the __dict__ of another."""
    vars(module).update(state)
    type(module).__name__ = "GraphModule"
    module.graph = state["_graph"]


def shallow_copy(module: GraphModule) -> GraphModule:
    # The copy gets its own dicts of attributes and hooks, and shares their contents.
    state = {
        name: copy.copy(value) if isinstance(value, (dict, set)) else value
        for name, value in vars(module).items()
    }
    result = type(module).__new__(type(module))
    restore(result, state)
    return result


def reduce(module: GraphModule) -> tuple[Any, ...]:
    from ._unlift import _keep_mode  # which imports this module

    cls = next(c for c in type(module).__mro__ if "<locals>" not in c.__qualname__)
    state = _without_method_overrides(module)
    # An overridden train() or eval() cannot be pickled. nn.Module's would only set the
    # flag, which would be silently wrong.
    for name, args in (("train", ()), ("eval", (False,))):
        if name in vars(module):
            state.setdefault(name, functools.partial(_keep_mode, module, *args))
    state["_graph"] = _Reduced(_reduce_graph(module.graph))
    state["_modules"] = _picklable_children(module)
    state["meta"] = picklable_meta(module.meta)
    state["shape_env"] = None
    return _allocate, (cls,), state, None, None, restore


def unflattened_state(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the state to pickle for an unflattened module or its submodule."""
    state = torch.nn.Module.__getstate__(module)
    state["_modules"] = _picklable_children(module)
    if "graph" in state:
        state["graph"] = _Reduced(_reduce_graph(state["graph"]))
    if "graph_module" in state:
        state["graph_module"] = None  # finalize() makes it again.
    return state


def picklable_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """The entries of a module's metadata that can be pickled."""
    result = {}
    for key, value in meta.items():
        if key != "unflattened_module":  # unflatten() adds this to its program's meta.
            with contextlib.suppress(Exception):
                pickle.dumps(value)
                result[key] = value
    return result


def _picklable_children(module: torch.nn.Module) -> dict[str, Any]:
    return {
        name: _Reduced(reduce(child)) if isinstance(child, GraphModule) else child
        for name, child in module._modules.items()
    }


class _Reduced:
    """Pickles as the given __reduce__ value, and so unpickles as another object."""

    def __init__(self, reduction: tuple[Any, ...]) -> None:
        self.reduction = reduction

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction


@dataclasses.dataclass
class _NodeName:
    name: str


def _allocate(cls: type[GraphModule]) -> GraphModule:
    return cls.__new__(cls)


def _picklable(meta: dict[str, Any]) -> dict[str, Any]:
    return {key: meta[key] for key in _PICKLED_META if key in meta}


def _find_op(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _by_name(value: Any) -> Any:
    if isinstance(value, torch.fx.Node):
        return _NodeName(value.name)
    if isinstance(value, torch._ops.HigherOrderOperator):
        return _Reduced((_find_op, (f"{value.namespace}.{value.name()}",)))
    if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return _Reduced((_find_op, (str(value),)))
    return value


def _reduce_graph(graph: Graph) -> tuple[Any, ...]:
    nodes = []
    for node in graph.nodes:
        arguments = map_aggregate((node.args, node.kwargs), _by_name)
        meta = _picklable(node.meta)
        nodes.append((node.op, node.name, _by_name(node.target), arguments, meta))
    return _build_graph, (nodes, graph._codegen)


def _build_graph(nodes: list[Any], codegen: torch.fx.graph.CodeGen) -> Graph:
    graph, by_name = Graph(), {}
    for op, name, target, arguments, meta in nodes:
        args, kwargs = map_aggregate(
            arguments, lambda x: by_name[x.name] if isinstance(x, _NodeName) else x
        )
        by_name[name] = graph.create_node(op, target, args, kwargs, name)
        by_name[name].meta = meta
    graph.set_codegen(codegen)
    return graph
