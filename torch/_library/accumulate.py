"""
Defines the accumulating form of a custom op. See Note [Accumulating in place].

That form is an op of its own, which mutates its first argument. So a compiler needs no
new way to call it, and looks its kernel up at run time.
"""

from collections.abc import Callable
from typing import Any, TYPE_CHECKING

import torch
from torch._ops import OpOverload

from . import utils
from .simple_registry import singleton


if TYPE_CHECKING:
    from torch.library import Library


# The accumulating form's name for its first argument.
TOTAL = "_total"
# These say what a kernel needs, and not what its result is.
_INHERITED_TAGS = {
    torch.Tag.cudagraph_unsafe,
    torch.Tag.flexible_layout,
    torch.Tag.needs_contiguous_strides,
    torch.Tag.needs_exact_strides,
    torch.Tag.needs_fixed_stride_order,
}


def find(op: object) -> OpOverload | None:
    """Returns the accumulating form that is registered for `op`."""
    if not isinstance(op, OpOverload):
        return None
    return singleton.find(op.name()).accumulating_form


def register(op: OpOverload, fn: Callable[..., object], lib: "Library") -> None:
    schema, entry = op._schema, singleton.find(op.name())
    _check(op)
    if entry.accumulating_form is not None:
        raise RuntimeError(f"{op} already has a kernel from register_accumulate.")

    def kernel(total: torch.Tensor, /, *args: Any, **kwargs: Any) -> None:
        args, kwargs = utils.fill_defaults(schema, args, kwargs)
        fn(total, *args, **kwargs)

    name = f"_accumulate_{op.__name__.replace('.', '_')}"
    arguments = str(schema).partition("(")[2].rpartition(") -> ")[0]
    arguments = ", ".join(filter(None, [f"Tensor(a!) {TOTAL}", arguments]))
    lib.define(
        f"{name}({arguments}) -> ()", tags=[*_INHERITED_TAGS.intersection(op.tags)]
    )
    lib.impl(name, kernel, "CompositeExplicitAutograd")
    lib.impl(name, lambda *args, **kwargs: None, "Meta")
    entry.accumulating_form = utils.lookup_op(f"{op.namespace}::{name}")
    lib._registration_handles.append(
        utils.RegistrationHandle(lambda: setattr(entry, "accumulating_form", None))
    )


def _check(op: OpOverload) -> None:
    results = [str(result.type) for result in op._schema.returns]
    if results != ["Tensor"] or not utils.is_functional_schema(op._schema):
        raise ValueError(
            f"register_accumulate needs an op that mutates nothing and returns one new "
            f"Tensor, but got {op._schema}."
        )
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise ValueError(
            f"register_accumulate does not take a random op such as {op}, because the "
            f"compiler may call the kernel at another point than the op."
        )
