"""
Computes the AOTAutogradCache key of a graph from compiled autograd.

Note [Cache keys for a compiled backward]
Such a graph calls functions for the built-in autograd nodes, and closures over the
metadata of a compiled forward. The cache identifies a function by its import path, and
these have none. So each has an `_aot_cache_key` attribute: a tuple that, together with
PyTorch's source, determines what the function does, or None if it cannot be cached. For
an allow_in_graph closure around a HOP, the tuple holds the op, its constant args and
kwargs, and the positions of the other arguments.

A cache hit must give what tracing would have given. So the same rule applies to the
rest of the graph: it bypasses the cache if tracing could run any code that is not
PyTorch's. Dynamo has already inlined hooks and the backward of an autograd.Function, so
they are in the graph like any other code. For custom ops, see
Note [Cache keys for code behind a custom op].

The key holds the structure of the graph and not its code, because the node names in the
code come from per-process counters.
"""

import collections
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.utils import is_safe_constant
from torch._inductor.codecache import (
    _collect_nested_region_inductor_config_patches,
    BypassFxGraphCache,
)
from torch._inductor.custom_op_key import custom_ops_of, is_custom, nodes_of, results_of
from torch._inductor.unlifted_symints import unlifted_symints
from torch._library.simple_registry import singleton
from torch._library.utils import is_builtin
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, optimization_hint
from torch.multiprocessing.reductions import StorageWeakRef
from torch.types import IntLikeType
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .schemas import AOTConfig
from .traced_key import TRACED_DISPATCH_KEYS


_CONSTANTS = (
    bool,
    bytes,
    complex,
    float,
    int,
    str,
    torch.device,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    type(None),
    type(Ellipsis),
)
# Python's own functions change only with its version, which is part of every key.
_KNOWN_PACKAGES = {"torch", "builtins", "math", "operator", "_operator"}


def has_key(target: object) -> bool:
    # Not getattr: an OpOverloadPacket would look for an overload of that name.
    return getattr(target, "__dict__", {}).get("_aot_cache_key") is not None


def is_compiled_backward(gm: GraphModule) -> bool:
    return any(has_key(node.target) for node in nodes_of(gm))


def compiled_backward_key(
    gm: GraphModule, inputs: Sequence[Any], aot_config: AOTConfig
) -> object:
    """
    Returns what replaces `gm` and its annotations in the cache key, or raises
    BypassFxGraphCache.
    """
    for value in (*inputs, *(x for node in nodes_of(gm) for x in results_of(node))):
        if is_traceable_wrapper_subclass(value):
            _bypass(f"the __torch_dispatch__ of {type(value).__name__}")
    _check_builtin_ops(any(map(_starts_vmap, nodes_of(gm))))
    return (
        _describe_graph(gm, is_hidden=False),
        _describe_memory(inputs),
        _describe_decompositions(aot_config),
        _backend_settings(),
    )


def _bypass(what: str) -> NoReturn:
    raise BypassFxGraphCache(f"The key of a compiled backward cannot hold {what}")


def _describe_graph(gm: GraphModule, is_hidden: bool) -> object:
    """
    Describes the structure of `gm`. `is_hidden` means that it is a HOP subgraph inside
    an allow_in_graph closure, which the rest of the cache key does not see.
    """
    if is_hidden and _collect_nested_region_inductor_config_patches(gm):
        _bypass("the options of a nested region")
    indices: dict[Node, int] = {}
    described: list[object] = []
    for node in gm.graph.nodes:
        indices[node] = len(indices)
        if is_hidden and (custom_ops_of(node) or "kernel_idx" in node.kwargs):
            _bypass(f"{node.target} in a nested region")
        # call_id is from a counter, and only pairs a region with its backward.
        for name, value in (node.meta.get("custom") or {}).items():
            if name != "call_id" and is_safe_constant(value):
                described.append(("annotation", name, value))
        if node.op == "placeholder":
            described.append(node.op)
        elif node.op == "get_attr":
            body = torch.fx.graph_module._get_attr(gm, str(node.target))
            if not isinstance(body, GraphModule):
                _bypass(f"the attribute {node.target}")
            described.append(_describe_graph(body, is_hidden))
        elif node.op == "call_module":
            _bypass(f"the module {node.target}")
        else:
            call = _describe_call(node.target, node.args, node.kwargs, indices)
            described.append((node.op, call))
    return described


def _describe_call(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], indices: dict[Node, int]
) -> object:
    # Drop the identifier, which only serves to compile equal regions once.
    if target is torch.ops.higher_order.invoke_subgraph:
        args = (args[0], *args[2:])

    def describe(value: Any) -> object:
        if isinstance(value, Node):
            return indices[value]
        if type(value) in _CONSTANTS:
            return repr(value)
        if isinstance(value, (list, tuple)):
            return type(value).__name__, *map(describe, value)
        if isinstance(value, dict):
            return "dict", *map(describe, value.items())
        if isinstance(value, slice):
            return "slice", *map(describe, (value.start, value.stop, value.step))
        if isinstance(value, GraphModule):
            return _describe_graph(value, is_hidden=True)
        return "function", _describe_function(value)

    return describe(target), describe(args), describe(kwargs)


def _describe_function(fn: Any) -> object:
    if has_key(fn):
        key = fn._aot_cache_key
        if isinstance(key[0], HigherOrderOperator):
            op, args, kwargs, positions = key
            return _describe_call(op, args, kwargs, {}), positions
        return key
    if isinstance(fn, (OpOverload, OpOverloadPacket)):
        return str(fn)
    if isinstance(fn, HigherOrderOperator):
        if _is_known(type(fn)):
            return fn.name()
    elif hasattr(fn, "__qualname__") and "<" not in fn.__qualname__ and _is_known(fn):
        return f"{fn.__module__}.{fn.__qualname__}"
    _bypass(repr(fn))


def _layers(fn: Any) -> Iterator[Any]:
    while fn is not None:
        if isinstance(fn, functools.partial):
            fn = fn.func
        else:
            yield fn
            fn = getattr(fn, "__dict__", {}).get("__wrapped__")


def _is_known(fn: Any) -> bool:
    """Whether fn is PyTorch's or Python's own, so that the key already covers it."""
    for layer in _layers(fn):
        # Use __globals__, because functools.wraps copies __module__.
        if isinstance(layer, types.FunctionType):
            module = layer.__globals__.get("__name__")
        else:
            module = getattr(layer, "__module__", None)
        if str(module).partition(".")[0] not in _KNOWN_PACKAGES:
            return False
    return True


def _dense_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [
        x
        for x in values
        if isinstance(x, torch.Tensor)
        and x.layout == torch.strided
        and not is_traceable_wrapper_subclass(x)
    ]


def _geometry(x: torch.Tensor) -> tuple[IntLikeType, ...]:
    return *x.shape, *x.stride(), x.storage_offset()


def _symints(values: Sequence[Any]) -> list[torch.SymInt]:
    return [x for x in values if isinstance(x, torch.SymInt) and x.node.is_symbolic()]


def _describe_memory(inputs: Sequence[Any]) -> object:
    """
    Describes which inputs share a storage, and their offsets. Tracing depends on both:
    gradients may be views of one buffer, and the backward of a view reads its offset.
    """
    tensors = _dense_tensors(inputs)
    guarded = free_symbols([*_symints(inputs), *unlifted_symints(inputs)])
    sharing = collections.defaultdict(list)
    described: list[object] = []
    for i, x in enumerate(tensors):
        if not free_symbols(_geometry(x)) <= guarded:
            _bypass("guards on a size that is in no input")
        sharing[StorageWeakRef(x.untyped_storage())].append(i)
        described.append((x.storage_offset(), x.is_leaf, x._is_zerotensor()))
    for group in sharing.values():
        if len(group) == 1:
            continue
        for i in group:
            x = tensors[i]
            same = next(j for j in group if tensors[j] is x)
            # AOTAutograd decides whether they overlap from the size hints.
            hints = [optimization_hint(size) for size in _geometry(x)]
            described.append((i, group[0], same, hints, x._base))
    return described


def _describe_decompositions(aot_config: AOTConfig) -> object:
    described = []
    for op, fn in (aot_config.decompositions or {}).items():
        if isinstance(op, OpOverload) and is_custom(op):
            continue
        if not _is_known(fn):
            _bypass(f"the decomposition of {op}")
        # Leave out other ops, whose decompositions vary with what is imported.
        if isinstance(op, OpOverload) and is_builtin(op):
            name = getattr(next(_layers(fn)), "__qualname__", "")
            described.append(f"{op.name()} {name}")
    return " ".join(sorted(described))


def _starts_vmap(node: Node) -> bool:
    return getattr(node.target, "__name__", None) == "_vmap_increment_nesting"


def _check_builtin_ops(has_vmap: bool) -> None:
    """
    Bypasses the cache if the user has registered a kernel for an aten op that tracing
    would run. Any derivative formula in the graph might call that op.
    """
    for registration in list(torch.library._impls):
        namespace, name, key = registration.split("/", 2)
        # PyTorch itself registers Python kernels for these two keys.
        if key in ("PythonTLSSnapshot", "FuncTorchDynamicLayerFrontMode"):
            continue
        # The first use of vmap registers such kernels, and only vmap runs them.
        if key == "FuncTorchBatched" and not has_vmap:
            continue
        is_aten = namespace == "aten" and f"aten::{name}" not in torch.library._defs
        if is_aten and key.startswith(TRACED_DISPATCH_KEYS):
            _bypass(f"the {key} kernel of aten::{name}")
    for name in list(torch.ops.aten):
        packet = getattr(torch.ops.aten, name)
        for op in [getattr(packet, overload) for overload in packet]:
            kernels = [*op.py_kernels.values(), *op.python_key_table.values()]
            if entry := singleton.get(op.name()):
                kernels += entry.torch_dispatch_rules._data.values()
            if not all(map(_is_known, kernels)) and not is_custom(op):
                _bypass(f"a Python kernel of {op}")


def _backend_settings() -> object:
    """The flags by which derivative formulas and composite ops choose a kernel."""
    cuda = torch.backends.cuda
    return (
        torch._C._get_mkldnn_enabled(),
        torch._C._get_cudnn_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
    )
