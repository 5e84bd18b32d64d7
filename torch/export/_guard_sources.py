"""
Refers to the inputs in a program's shape guards by their flat index.

Note [Guards name inputs by flat index]
A guard is Python source in which the i-th user input is L['flat_args'][i]. So it
contains none of the user's names or dict keys, and means the same whatever the
signature of the module that runs it. Strict export has always written guards this way,
and every release can load them.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._export.non_strict_utils import _enable_graph_inputs_of_type_nn_module
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .graph_signature import InputKind


if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from .exported_program import ExportedProgram


_PREFIX = "L['flat_args']["


def flat_source(index: int) -> str:
    return f"{_PREFIX}{index}]"


def is_resolved(guard: str) -> bool:
    """False for a saved guard with a path that upgrade_guards found in no input."""
    return guard.count("L[") == guard.count(_PREFIX)


def rename_inputs(guard: str, name_of: Callable[[int], str]) -> str:
    head, *rest = guard.split(_PREFIX)
    parts = (piece.partition("]") for piece in rest)
    return head + "".join(name_of(int(index)) + tail for index, _, tail in parts)


def user_inputs(ep: "ExportedProgram") -> list[torch.fx.Node]:
    nodes = ep.graph.find_nodes(op="placeholder")
    specs = ep.graph_signature.input_specs
    return [n for n, spec in zip(nodes, specs) if spec.kind == InputKind.USER_INPUT]


def print_guards(ep: "ExportedProgram", shape_env: "ShapeEnv") -> list[str]:
    """Prints the guards of `shape_env` that involve only the user inputs of `ep`."""
    from torch._dynamo.source import ConstantSource  # Dynamo imports export
    from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter

    if not shape_env.guards:
        return []
    # Tracing may have replaced a symbol since a guard on it was recorded.
    names: dict[object, str] = {}
    for i, node in enumerate(user_inputs(ep)):
        for name, symint in _symints(flat_source(i), node.meta.get("val")):
            names.setdefault(symint.node._expr, name)
            names.setdefault(symint.node.expr, name)

    sources: dict[Any, Any] = {}
    for symbol, origins in shape_env.var_to_sources.items():
        # The root of a derived dim is not an input, and its range is checked elsewhere.
        if not any(isinstance(origin, ConstantSource) for origin in origins):
            value = shape_env.replace(symbol)
            constant = str(value) if value.is_number else None
            if source := names.get(symbol) or names.get(value) or constant:
                sources[symbol] = [source]

    printer: Any = ShapeGuardPythonPrinter(sources, str, sources)
    guards = [
        printer.doprint(guard.expr)
        for guard in shape_env.guards
        if guard.expr.free_symbols <= sources.keys()
    ]
    return [guard for guard in guards if _PREFIX in guard]


def _symints(name: str, value: Any) -> Iterator[tuple[str, torch.SymInt]]:
    if isinstance(value, torch.SymInt):
        yield name, value
    elif isinstance(value, torch.Tensor):
        for dim, size in enumerate(value.size()):
            yield from _symints(f"{name}.size()[{dim}]", size)
        if value.layout == torch.strided:
            for dim, stride in enumerate(value.stride()):
                yield from _symints(f"{name}.stride()[{dim}]", stride)
            yield from _symints(f"{name}.storage_offset()", value.storage_offset())
        if is_traceable_wrapper_subclass(value):
            for attr in value.__tensor_flatten__()[0]:
                yield from _symints(f"{name}.{attr}", getattr(value, attr))


def inputs_of(guard: str) -> list[int]:
    return [int(piece.partition("]")[0]) for piece in guard.split(_PREFIX)[1:]]


def carry_guards(source: "ExportedProgram", target: "ExportedProgram") -> list[str]:
    """The guards of `source`, for a program that a pass has made from it."""
    old, new = user_inputs(source), user_inputs(target)
    places = {node.name: i for i, node in enumerate(new)}
    if len(old) == len(new) and places.keys() != {node.name for node in old}:
        return source._guards_code  # The inputs were renamed.
    # An input that is gone may have had the same size as one that stays.
    kept, gone = {}, {}
    for i, node in enumerate(old):
        for name, symint in _symints(flat_source(i), node.meta.get("val")):
            if node.name in places:
                kept.setdefault(symint.node.expr, name)
            else:
                gone[name] = symint.node.expr
    guards = []
    for guard in source._guards_code:
        for name, expr in gone.items():
            guard = guard.replace(name, kept.get(expr, name))
        names = [old[i].name for i in inputs_of(guard)]
        if all(name in places for name in names):
            guards.append(
                rename_inputs(guard, lambda i: flat_source(places[old[i].name]))
            )
        elif any(name in places for name in names):
            text = rename_inputs(guard, lambda i: old[i].name)
            warnings.warn(
                f"The program no longer has all the inputs of its guard {text}, so that "
                "cannot be checked. The graph is right only for inputs that meet it.",
                stacklevel=2,
            )
    return guards


def input_names(ep: "ExportedProgram") -> list[str]:
    """Returns each user input's name for error messages, such as batch['mask']."""
    names = [name + path for name, path in _input_paths(ep, ep.example_inputs)]
    return names or [node.name for node in user_inputs(ep)]


def _input_paths(ep: "ExportedProgram", inputs: Any) -> list[tuple[str, str]]:
    """For each user input, returns its argument of forward and its path in that."""
    from ._unlift import _check_inputs_match, _get_codegen  # which imports this module

    if not inputs:
        return []
    signature: Any = ep.module_call_graph[0].signature
    codegen = _get_codegen(signature.in_spec, None, signature.forward_arg_names)
    arguments = codegen.pytree_info.orig_args
    args, kwargs = inputs
    try:
        with _enable_graph_inputs_of_type_nn_module(inputs):
            leaves = _check_inputs_match(args, kwargs, signature.in_spec)
    except ValueError:  # An example input, such as a cache, changed after the export.
        return []
    return [
        (key.key if kind.idx else arguments[key.idx], pytree.keystr(tuple(path)))
        for (kind, key, *path), _ in leaves
    ]


def upgrade_guards(ep: "ExportedProgram", guards: Sequence[str]) -> list[str]:
    """Rewrites saved guards that use paths, such as L['d'][0], to use flat indices."""
    if all(map(is_resolved, guards)):
        return list(guards)

    in_spec: Any = ep.call_spec.in_spec
    values = [node.meta.get("val") for node in user_inputs(ep)]
    paths = _input_paths(ep, ep.example_inputs) or _input_paths(
        ep, in_spec.unflatten(values)
    )
    indices = {}
    for i, (name, path) in enumerate(paths):
        stem, _, number = name.rpartition("_")
        indices[f"[{stem!r}][{number}]{path}"] = i  # *args become args_0, args_1
    indices |= {f"[{name!r}]{path}": i for i, (name, path) in enumerate(paths)}
    indices |= {flat_source(i)[1:]: i for i in range(len(paths))}
    lengths = sorted(set(map(len, indices)), reverse=True)

    def upgrade(guard: str) -> str:
        result, done = "", 0
        while (start := guard.find("L[", done)) >= 0:
            # The path starts after the L, or after the name of **kwargs. Take the
            # longest match, so that the field mask_ids is not mistaken for mask.
            candidates = (
                (begin, guard[begin : begin + length])
                for begin in (start + 1, guard.index("]", start) + 1)
                for length in lengths
            )
            begin, path = next((c for c in candidates if c[1] in indices), (0, None))
            if path is None:
                return guard  # It stays unresolved, and a check of it fails.
            result += guard[done:start] + flat_source(indices[path])
            done = begin + len(path)
        return result + guard[done:]

    return list(map(upgrade, guards))
