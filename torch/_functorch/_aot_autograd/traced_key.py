"""
Keys AOTAutogradCache on the traced graph if tracing runs user code behind a custom op.

Note [Cache keys for code behind a custom op]
AOTAutograd traces through an op's registered backward and jvp, and through its
composite kernel, decomposition or triton_op implementation. None of these appears in
Dynamo's graph. Their source code would not be a sound key, because they may call
helpers, read globals, or be written in C++. Only the trace shows all that they do. So
such a graph is traced before it is looked up, and a cache hit saves the later stages:
partitioning, the joint passes and Inductor.

An op that is only called, and not differentiated, stays in the graph unchanged. Then
custom_op_details() covers all that matters, and the graph is looked up without tracing.
"""

import collections
import dataclasses
import re
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch._inductor.codecache import (
    BypassFxGraphCache,
    FxGraphCachePickler,
    FxGraphHashDetails,
)
from torch._inductor.custom_op_key import custom_ops_of, nodes_of, results_of
from torch._library import formulas
from torch._library.custom_ops import _maybe_get_opdef
from torch._library.simple_registry import singleton
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from .schemas import AOTConfig, ViewAndMutationMeta


# The dispatch keys whose kernels run during tracing. Meta and CompositeExplicitAutograd
# kernels only act as the fake kernel there.
TRACED_DISPATCH_KEYS = (
    "ADInplaceOrView",
    "Autocast",
    "Autograd",
    "BackendSelect",
    "CompositeImplicit",
    "Conjugate",
    "FuncTorch",
    "Functionalize",
    "Negative",
    "Python",
    "ZeroTensor",
)


@dataclasses.dataclass(frozen=True)
class Trace:
    graph: GraphModule
    metadata: ViewAndMutationMeta

    def key(self) -> str:
        # Inductor's constant folding runs the real kernel of a pointwise op. That
        # happens before the FxGraphCache lookup, but a hit in this cache would skip it.
        if any(_is_folded(op) for n in nodes_of(self.graph) for op in custom_ops_of(n)):
            raise BypassFxGraphCache(
                "A custom op that is tagged pointwise may be folded"
            )
        details = FxGraphHashDetails(self.graph, (), {}, ())
        has_triton_kernels = bool(details.user_defined_triton_source)
        # The graph does not say which outputs require grad, or what they alias.
        outputs = [
            (o.output_type, o.base_idx, o.requires_grad, o.requires_grad_for_backward)
            for o in self.metadata.output_info
        ]
        grad_mode = self.metadata.grad_enabled_mutation
        signature = repr((self.metadata.input_info, outputs, grad_mode))
        pickler = FxGraphCachePickler(self.graph, has_triton_kernels)
        return pickler.get_hash((details, signature))


def needs_traced_key(
    mod: torch.nn.Module, args: Sequence[Any], aot_config: AOTConfig
) -> bool:
    """See Note [Cache keys for code behind a custom op]"""
    calls = [(node, op) for node in nodes_of(mod) for op in custom_ops_of(node)]
    if not calls:
        return False
    decomposed = aot_config.decompositions or ()
    return (
        _may_differentiate(mod, args)
        or not all(_shows_fake_results(node, op) for node, op in calls)
        or not all(_is_opaque(op, decomposed) for op in {op for _, op in calls})
    )


def _may_differentiate(mod: torch.nn.Module, args: Sequence[Any]) -> bool:
    nodes = list(nodes_of(mod))
    if not torch.is_grad_enabled() and not any(map(_may_enable_grad, nodes)):
        return False
    values = (*args, *(value for node in nodes for value in results_of(node)))
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)


def _may_enable_grad(node: Node) -> bool:
    if node.target is torch._C._set_grad_enabled:
        return node.args != (False,)
    return node.target is torch.autograd.grad_mode._enter_inference_mode


def _shows_fake_results(node: Node, op: OpOverload) -> bool:
    if not op._schema.returns:
        return True
    if "example_value" not in node.meta and "val" not in node.meta:
        return False
    # Fake tensors run the real kernel on small constants.
    return all(getattr(x, "constant", None) is None for x in results_of(node))


def _is_folded(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags


def _is_opaque(op: OpOverload, decomposed: Container[OpOverload]) -> bool:
    """Whether tracing only records a call of `op`, if it needs no gradient."""
    entry, info = singleton.find(op.name()), formulas.find(op)
    if (
        op in decomposed
        or op.py_kernels
        or op.python_key_table
        or op.functorch_table
        or entry.torch_dispatch_rules._data
        or (info is not None and info._jvp_fn is not None)
        or _is_folded(op)
    ):
        return False

    # The dump has a line for each kernel, even for one that another overrides.
    dump = torch._C._dispatch_dump(op.name())
    if not dump:  # a TorchScript op, which may call any other
        return False
    kernels = collections.Counter(re.findall(r"^\w+", dump, re.MULTILINE))
    # Do not count the kernels that torch.library registers, which only redispatch.
    kernels["Autograd"] -= len(entry.formulas)
    if _maybe_get_opdef(op) is not None:
        kernels["Autograd"] -= 1
        if op._schema.is_mutable:
            kernels["ADInplaceOrView"] -= 2
    return not any(key.startswith(TRACED_DISPATCH_KEYS) for key in +kernels)
