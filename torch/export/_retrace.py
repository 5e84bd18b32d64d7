"""Retraces a GraphModule with an Interpreter, which preserves each node's metadata."""

import contextlib
import inspect
from collections.abc import Generator
from typing import Any, cast

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx._pytree import tree_flatten_spec
from torch.fx.graph import _PyTreeCodeGen


def call_with_interpreter(
    interpreter: torch.fx.Interpreter, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls the interpreter's module with its hooks, interpreting its forward."""
    with interpreted(interpreter):
        return interpreter.module(*args, **kwargs)


@contextlib.contextmanager
def interpreted(interpreter: torch.fx.Interpreter) -> Generator[None, None, None]:
    """Within this context, the interpreter replaces its module's forward."""
    module = interpreter.module
    _LazyGraphModule.force_recompile(module)  # type: ignore[arg-type]
    graph = cast(torch.fx.Graph, interpreter.graph)
    signature = inspect.signature(module.forward)

    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = _graph_inputs(graph, [*bound.args, *bound.kwargs.values()])
        with torch.fx.traceback.preserve_node_meta():
            return interpreter.run(*inputs)

    # Only Module.__call__ knows how to run the hooks. It looks up forward on the
    # instance, so replace it there.
    own = {"forward": vars(module)["forward"]} if "forward" in vars(module) else {}
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update(own)


def _graph_inputs(graph: torch.fx.Graph, arguments: list[Any]) -> list[Any]:
    """Flattens forward's arguments as its generated code does: by key, not by order."""
    if not isinstance(graph._codegen, _PyTreeCodeGen):
        return arguments
    spec = graph._codegen.pytree_info.in_spec
    if spec.type is tuple and [child.type for child in spec.children()] == [
        tuple,
        dict,
    ]:
        positional, keywords = spec.children()
        count = positional.num_children
        by_name = dict(zip(keywords.context, arguments[count:]))
        return tree_flatten_spec((arguments[:count], by_name), spec)
    return tree_flatten_spec(arguments, spec)
