"""
Keeps the nn_module_stack of an exported module that is traced inside a larger one.

Its nodes have their nn_module_stack from the first export, relative to its own root.
Its submodules only hold state and are never called, so a tracer cannot learn their
paths from module calls. Instead, the tracer appends each node's stack to the current
one.
"""

import contextlib
from collections.abc import Generator
from typing import Any

from torch.fx import GraphModule, Interpreter

from ._retrace import interpreted


# An nn_module_stack: maps the key of each call to the module's path and class
ModuleStack = dict[str, tuple[str, Any]]


class NestedStacks:
    """
    Nests the stacks of the nodes in one call of an exported module under `outer`, whose
    last entry is that call.
    """

    def __init__(self, outer: ModuleStack, num_calls: dict[str, int]) -> None:
        self.outer = dict(outer)
        self.num_calls = num_calls
        self.keys: dict[str, str] = {}

    def nest(self, inner: ModuleStack | None) -> ModuleStack:
        stack = self.outer.copy()
        root_key, (root, _) = next(reversed(stack.items()))
        for key, (path, cls) in (inner or {}).items():
            if not path:
                stack[root_key] = (root, cls)
                continue
            path = f"{root}.{path}"
            if key not in self.keys:
                # unflatten() tells the calls of one module apart by this suffix.
                calls = self.num_calls.get(path, 0)
                self.num_calls[path] = calls + 1
                self.keys[key] = f"{path}@{calls}" if calls else path
            stack[self.keys[key]] = (path, cls)
        return stack

    @contextlib.contextmanager
    def applied_to(self, module: GraphModule) -> Generator[None, None, None]:
        """Within this context, calling the module traces nodes with nested stacks."""
        graphs = (m.graph for m in module.modules() if isinstance(m, GraphModule))
        metas = {node: node.meta for graph in graphs for node in graph.nodes}
        try:
            for node, meta in metas.items():
                inner = (
                    meta.get("nn_module_stack") if node.op == "call_function" else None
                )
                node.meta = {**meta, "nn_module_stack": self.nest(inner)}
            interpreter = Interpreter(module)
            interpreter.extra_traceback = False
            with interpreted(interpreter):
                yield
        finally:
            for node, meta in metas.items():
                node.meta = meta
