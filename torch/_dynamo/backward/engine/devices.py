"""
Gives the user's code in a backward the current device that it has in eager.

The eager engine makes a node's device current before it runs the node. ATen's kernels
choose their device from their inputs anyway. But other code may launch a Triton kernel,
or allocate on "cuda", and so has to run on the right one.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor.custom_op_key import nodes_of
from torch.fx import GraphModule

from ..graph.nodes import is_foreign
from ..policy import Policy
from ..reasons import Kind, Reason
from .fallback import NotCompiled


def needed_by(
    gm: GraphModule, inputs: Iterable[torch.Tensor], policy: Policy
) -> torch.device | None:
    """Returns the device that has to be current, if any. Raises if that is in doubt."""
    devices = {t.device for t in inputs if t.device.type in ("cuda", "xpu")}
    if not devices or not any(map(is_foreign, nodes_of(gm))):
        return None
    others = sorted(str(device) for device in devices if not _is_current(device))
    if len(devices) > 1 or (others and policy.screens):
        raise NotCompiled(Reason(Kind.DEVICE, ", ".join(others)))
    return devices.pop()


def made_current(device: torch.device | None) -> Any:
    if device is None or _is_current(device):
        return contextlib.nullcontext()
    return getattr(torch, device.type).device(device.index)


def _is_current(device: torch.device) -> bool:
    module = getattr(torch, device.type)
    return device.index == (module.current_device() if module.is_initialized() else 0)
