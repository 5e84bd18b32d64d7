"""Each control flow op around a function, and the Python that it stands for."""

import torch
import torch._higher_order_ops as hops
from torch._higher_order_ops.map import map as map_rows


def _cond(fn, x):
    return torch.cond(x.sum() > 0, fn, torch.cos, (x,))


def _switch(fn, x):
    return hops.switch((x.sum() > 0).long(), [torch.cos, fn], (x,))


def _while_loop(fn, x):
    start = torch.zeros((), dtype=torch.long, device=x.device), x
    return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, fn(x)), start)[1]


OPS = {
    "cond": (_cond, lambda fn, x: fn(x)),
    "nested": (
        lambda fn, x: _cond(lambda x: _cond(fn, x).sin(), x),
        lambda fn, x: fn(x).sin(),
    ),
    "switch": (_switch, lambda fn, x: fn(x)),
    "while_loop": (_while_loop, lambda fn, x: fn(fn(x))),
    "base_hop": (lambda fn, x: hops.InvokeQuant()(fn, x), lambda fn, x: fn(x)),
    "map": (map_rows, lambda fn, x: torch.stack([fn(row) for row in x])),
}


def point(device):
    values = torch.linspace(0.1, 0.9, 12, device=device, dtype=torch.double)
    return values.reshape(3, 4).clone().requires_grad_()
