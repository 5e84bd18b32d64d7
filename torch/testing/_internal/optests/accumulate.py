"""Checks a kernel from torch.library.register_accumulate against its op."""

from typing import Any

import torch
from torch._library import accumulate
from torch._ops import OpOverload
from torch._subclasses.schema_check_mode import SchemaCheckMode
from torch.testing._comparison import default_tolerances


@torch.no_grad()
def accumulate_check(
    op: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rtol: float | None,
    atol: float | None,
) -> None:
    form = accumulate.find(op)
    if form is None:
        return
    result = op(*args, **kwargs)
    total = torch.ones_like(result)
    if result.numel() and (result.is_floating_point() or result.is_complex()):
        # Near the result's size, so that neither is lost in rounding, nor do they cancel.
        total *= 1.5 * result.abs().nan_to_num(0, 0).max().item() or 1
    expected = total + result
    try:
        with SchemaCheckMode():
            form(total, *args, **kwargs)
    except Exception as e:
        raise AssertionError(f"The kernel from register_accumulate failed: {e}") from e
    if rtol is None:
        rtol, atol = default_tolerances(result)[0], 0.0
    torch.testing.assert_close(
        total,
        expected,
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda details: (
            f"The kernel from register_accumulate must add the result of {op} to its "
            f"first argument, in place.\n{details}"
        ),
    )
