"""
Lets an unflattened module be exported with the original model's dynamic_shapes.

dynamic_shapes must match the signature of forward, which for an UnflattenedModule is
(*args, **kwargs). A spec that matches the model's inputs is rewritten to that form.
"""

import copy
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._dynamo.exc import UserError
from torch.fx.experimental.dynamic_spec import ParamsSpec, ShapesSpec

from ._unlift import _get_codegen
from .dynamic_shapes import (
    _check_dynamic_shapes,
    _combine_args,
    _IntWrapper,
    _normalize_dynamic_shapes,
)
from .unflatten import UnflattenedModule


def adapt_dynamic_shapes(
    mod: torch.nn.Module, args: Any, kwargs: dict[str, Any] | None, shapes: Any
) -> tuple[Any, list[str] | None]:
    """
    Returns dynamic_shapes for mod.forward, and the names of the inputs if it had to be
    rewritten.
    """
    if not (
        isinstance(mod, UnflattenedModule)
        and type(mod).forward is UnflattenedModule.forward
        and isinstance(args, tuple)
        and shapes
    ):
        return shapes, None
    signature: Any = mod.module_call_graph[0].signature
    in_spec, kwargs = signature.in_spec, kwargs or {}
    if len(args) != in_spec.child(0).num_children:  # It has a flat_args_adapter.
        return shapes, None
    names = _get_codegen(
        in_spec, None, signature.forward_arg_names
    ).pytree_info.orig_args
    positional = names[: len(args)]

    if isinstance(shapes, (ShapesSpec, ParamsSpec)):
        adapted = _adapt_shapes_spec(shapes, positional)
    elif isinstance(shapes, (dict, tuple, list)):
        # As in module(), keyword arguments are in the order of the first export.
        keywords = {name: kwargs[name] for name in names if name in kwargs} | kwargs
        adapted = _adapt_dims(mod, dict(zip(positional, args)), keywords, shapes)
    else:
        adapted = None
    return (shapes, None) if adapted is None else (adapted, [*positional, *kwargs])


def _adapt_dims(
    mod: UnflattenedModule, args: dict[str, Any], kwargs: dict[str, Any], shapes: Any
) -> dict[str, Any] | None:
    args, kwargs = pytree.tree_map_only(int, _IntWrapper, (args, kwargs))
    if _fits_forward(mod, tuple(args.values()), kwargs, shapes):
        return None
    inputs = args | kwargs
    if isinstance(shapes, dict):
        by_name = shapes = _without_variadics(shapes, inputs)
        if "args" in shapes.keys() - inputs.keys():  # Meant for forward(*args).
            return None
    else:
        by_name = dict(zip(inputs, shapes))
    _check_dynamic_shapes(inputs, shapes)  # Raises with the user's input names.

    adapted: dict[str, Any] = {}
    if args:
        adapted["args"] = tuple(by_name[name] for name in args)
    if kwargs:
        adapted["kwargs"] = {name: by_name[name] for name in kwargs}
    return adapted


def _fits_forward(
    mod: UnflattenedModule, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> bool:
    try:
        shapes = _normalize_dynamic_shapes(shapes, mod, args, kwargs)
        _check_dynamic_shapes(_combine_args(mod, args, kwargs), shapes)
    except (UserError, AssertionError, ValueError):
        return False
    return True


def _without_variadics(
    shapes: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    """
    Expands the specs of a model's *rest and **options. Export knows the former as
    rest_0, rest_1, and the latter by their keywords.
    """
    result = {}
    for name, spec in shapes.items():
        if name in inputs:
            result[name] = spec
        elif isinstance(spec, tuple) and f"{name}_0" in inputs:
            result.update({f"{name}_{i}": item for i, item in enumerate(spec)})
        elif isinstance(spec, dict) and spec and spec.keys() <= inputs.keys():
            result.update(spec)
        else:
            result[name] = spec
    return result


def _adapt_shapes_spec(
    shapes: ShapesSpec | ParamsSpec, positional: list[str]
) -> ShapesSpec | None:
    spec = ShapesSpec(shapes) if isinstance(shapes, ParamsSpec) else copy.copy(shapes)
    if spec._params is None or spec._params._named_args.keys().isdisjoint(positional):
        return None
    params = spec._params = copy.copy(spec._params)
    named = params._named_args = dict(params._named_args)
    rest = params._varargs or []
    if rest:  # These are for the model's *rest, which starts at the last name_0.
        starts = [i for i, name in enumerate(positional) if name.endswith("_0")]
        positional = positional[: starts[-1]] if starts else positional
    params._varargs = [named.pop(name, None) for name in positional] + rest
    return spec
