# Owner(s): ["oncall: export"]

import io

import torch
from torch.export import Dim


AUTO = {0: Dim.AUTO}
REFUSAL = "Guard failed|Expected input|Runtime assertion|input tree spec"


def module_of(forward, **attributes):
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def reloaded(program):
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    buffer.seek(0)
    return torch.export.load(buffer)


def refuses(test, pattern=REFUSAL):
    errors = (AssertionError, RuntimeError, ValueError)
    return test.assertRaisesRegex(errors, pattern)


class Parity(torch.nn.Module):
    """What export makes of it is silently wrong for a length of the other parity."""

    def forward(self, x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
        self.register_buffer("kept", torch.randn(3))
        self.register_buffer("dropped", torch.randn(3), persistent=False)
        self.scale = torch.randn(3)

    def forward(self, x):
        return (self.body(x) + self.kept - self.dropped) * self.scale.to(x.device)
