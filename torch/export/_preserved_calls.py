"""
Implements preserve_module_call_signature for a second export.

Export finds a call's inputs and outputs with hooks that put tracepoints around it. The
submodules of an exported module are never called. So for the duration of an export, the
tracepoints are inserted into its graph, at the nodes that the first export recorded.
"""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Generator, Iterable
from typing import Any

from torch._export.wrappers import _export_tracepoint, _wrap_submodules
from torch.fx import Graph, GraphModule, Node

from .exported_program import ExportedProgram, ModuleCallSignature
from .graph_signature import ConstantArgument


def recorded_calls(ep: ExportedProgram, graph: Graph) -> dict[str, ModuleCallSignature]:
    """Returns the preserved signatures of `ep`, with the node names of `graph`."""
    calls = {e.fqn: e.signature for e in ep.module_call_graph if e.fqn and e.signature}
    if not calls:
        return {}
    names = {
        n.meta["from_node"][0].name: n.name
        for n in graph.nodes
        if "from_node" in n.meta
    }
    calls = copy.deepcopy(calls)
    for signature in calls.values():
        for values in (signature.inputs, signature.outputs):
            values[:] = (
                dataclasses.replace(v, name=names.get(v.name, "")) for v in values
            )
    return calls


@contextlib.contextmanager
def preserving_calls(
    root: Any, paths: Iterable[str], specs: dict[str, Any], prefix: str = ""
) -> Generator[None, None, None]:
    """
    Puts tracepoints around the calls of the submodules at `prefix` + `paths`, and fills
    in `specs`.
    """
    from ._unlift import _StatefulGraphModule  # which imports this module

    model = root.get_submodule(prefix.rstrip(".")) if prefix else root
    with contextlib.ExitStack() as stack:
        for path in paths:
            owner, inner = model, path
            while not isinstance(owner, _StatefulGraphModule) and "." in inner:
                name, _, inner = inner.partition(".")
                owner = getattr(owner, name)
            if isinstance(owner, _StatefulGraphModule):
                stack.enter_context(
                    _with_tracepoints(owner, inner, prefix + path, specs)
                )
            elif not isinstance(model, GraphModule):
                stack.enter_context(_wrap_submodules(root, [prefix + path], specs))
        yield


@contextlib.contextmanager
def _with_tracepoints(
    module: Any, inner: str, path: str, specs: dict[str, Any]
) -> Generator[None, None, None]:
    graph: Graph = module.graph
    nodes = {node.name: node for node in graph.nodes}
    calls = {
        call: signature
        for call, signature in module._preserved_calls.items()
        if call.partition("@")[0] == inner
    }
    values = [v for s in calls.values() for v in (*s.inputs, *s.outputs)]
    if not calls or not all(
        isinstance(v, ConstantArgument) or v.name in nodes for v in values
    ):
        warnings.warn(
            f"Cannot preserve the call signature of {inner!r} in an exported module. The "
            "first export must preserve it, and its inputs and outputs must still be there.",
            stacklevel=2,
        )
        yield
        return

    def mark(kind: str, values: list[Any], stack: dict[str, Any]) -> None:
        args = [
            v.value if isinstance(v, ConstantArgument) else nodes[v.name]
            for v in values
        ]
        node = graph.call_function(
            _export_tracepoint, tuple(args), {"kind": kind, "path": path}
        )
        node.meta["nn_module_stack"] = dict(stack)
        added.append(node)

    added: list[Node] = []
    try:
        for call, signature in calls.items():
            body = {n: s for n in nodes.values() if (s := _stack_up_to(n, call))}
            if not body:  # It has no ops, so unflatten() creates no module for it.
                continue
            (first, stack), (last, _) = (
                next(iter(body.items())),
                next(reversed(body.items())),
            )
            with graph.inserting_before(first):
                mark("module_call_inputs", signature.inputs, stack)
            with graph.inserting_after(last):
                mark("module_call_outputs", signature.outputs, stack)
            specs[path] = {"in_spec": signature.in_spec, "out_spec": signature.out_spec}
        module.recompile()
        yield
    finally:
        for node in added:
            graph.erase_node(node)
        module.recompile()


def _stack_up_to(node: Node, call: str) -> dict[str, Any] | None:
    """
    Returns the node's nn_module_stack up to `call`, such as "block@1", or None if the
    node is not inside that call.
    """
    stack = {}
    if node.op == "call_function":
        for key, (path, cls) in (node.meta.get("nn_module_stack") or {}).items():
            stack[key] = (path, cls)
            if path + "".join(key.partition("@")[1:]) == call:
                return stack
    return None
