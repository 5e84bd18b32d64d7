"""
Helpers that let the autograd kernel of a custom op run under torch.func.

Note [Custom ops under function transforms]
An autograd.Function runs before the dispatcher, so it has to handle all levels of the
transforms itself. An op does not. The dispatcher calls its autograd kernel once for
each level of grad or jvp, with that level's tensors, and the redispatch unwraps them
for the next outer level. So the kernel must do what a built-in op's kernel does: record
one node at its own level, and redispatch. A _SingleLevelFunction does that.

Applying any Function disables both grad mode and forward-mode AD while its forward and
its jvp run. A built-in kernel leaves them alone, because the outer levels read them
too, and would otherwise record nothing. So GradModes restores them.
"""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

import torch
from torch._functorch.utils import enable_single_level_autograd_function


class GradModes(NamedTuple):
    backward: bool
    forward: bool

    @staticmethod
    def current() -> "GradModes":
        return GradModes(torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())

    @contextlib.contextmanager
    def restored(self) -> Generator[None]:
        with (
            torch.set_grad_enabled(self.backward),
            torch.autograd.forward_ad._set_fwd_grad_enabled(self.forward),
        ):
            yield


def apply_at_this_level(function: Any, *args: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*args)
