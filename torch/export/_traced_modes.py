"""
Finds the training modes that an exported graph has built in.

train() and eval() cannot change a graph. They are right only if the graph does not depend
on the mode, or was traced in the one that is asked for. An op such as dropout shows its
mode in an argument. A Python branch on `self.training` leaves no trace in the graph, so
export records which modules had that flag read.
"""

import contextlib
from collections.abc import Generator, Iterator
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import torch
from torch._library.utils import zip_schema
from torch.fx import Graph, GraphModule
from torch.nn import Module


_modes_read: ContextVar[set[bool] | None] = ContextVar("_modes_read", default=None)


@contextlib.contextmanager
def recording_modes() -> Generator[set[bool]]:
    """Yields the set to which note_mode_read adds."""
    modes: set[bool] = set()
    token = _modes_read.set(modes)
    try:
        yield modes
    finally:
        _modes_read.reset(token)


def note_mode_read(module: object) -> None:
    modes = _modes_read.get()
    if modes is None or isinstance(module, GraphModule):
        return
    # PyTorch's own modules hand the flag to an op, except that attention hands over a
    # dropout probability of zero in eval mode.
    is_builtin = type(module).__module__.startswith("torch.")
    dropout = vars(module).get("dropout")
    if not is_builtin or (isinstance(dropout, float) and dropout > 0):
        modes.add(bool(vars(module).get("training", True)))


def observing_mode_reads() -> contextlib.AbstractContextManager[Any]:
    """For a tracer that runs the modules. Dynamo calls note_mode_read itself."""
    return patch.object(Module, "training", property(_get, _set), create=True)


def _get(module: Module) -> bool:
    if "training" not in module.__dict__:
        raise AttributeError("training")  # A ScriptModule has it in __getattr__.
    if not torch.compiler.is_dynamo_compiling():
        note_mode_read(module)
    return module.__dict__["training"]


def _set(module: Module, mode: bool) -> None:
    module.__dict__["training"] = mode


def traced_modes(module: Module) -> set[bool]:
    """The modes that the graphs in `module` are known to have built in."""
    modes: set[bool] = set()
    for child in module.modules():
        graph = vars(child).get("_graph") or vars(child).get("graph")
        if isinstance(graph, Graph):
            modes.update(vars(child).get("meta", {}).get("traced_modes", ()))
            modes.update(_modes_of_ops(graph))
    return modes


def _modes_of_ops(graph: Graph) -> Iterator[bool]:
    for node in graph.nodes:
        op = node.target
        if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
            continue
        args = {a.name: v for a, v in zip_schema(op._schema, node.args, node.kwargs)}
        drops_nothing = any(args.get(name) == 0 for name in ("p", "dropout"))
        if drops_nothing or args.get("running_mean", True) is None:
            continue
        if op is torch.ops.aten._native_batch_norm_legit_no_training.default:
            yield False
        elif args.get("dropout_p"):
            yield True
        for name in args.keys() & {"train", "training", "use_input_stats"}:
            yield args[name] is not False


def check_mode(module: Any, mode: bool) -> None:
    """Raises if the exported `module` would not behave as its model does in `mode`."""
    if mode is not module.meta.get("training") and traced_modes(module) - {mode}:
        method = "train" if mode else "eval"
        raise NotImplementedError(
            f"Calling {method}() is not supported yet. The module was exported in the "
            "other mode, and its graph depends on that, through dropout, batch norm or "
            f"code that reads self.training. Call {method}() on the model before "
            "exporting it."
        )
