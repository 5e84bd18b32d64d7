"""How a backward is treated. A Policy is made once, when a scope is entered."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import GraphModule


CompilerFn = Callable[[GraphModule], Callable[..., Any]]


class Fallback(enum.Enum):
    """When a backward runs eagerly. In the other cases it raises."""

    NEVER = enum.auto()
    # Where a compiled backward would be wrong, but not where the compiler fails.
    IF_WRONG = enum.auto()
    ALWAYS = enum.auto()


class Policy(NamedTuple):
    """The defaults are those of _enable() and config.compiled_autograd."""

    compiler_fn: CompilerFn
    dynamic: bool = False
    # Whether a graph keeps its first compiler, because each entry makes a new one.
    keeps_first_compiler: bool = True
    # Whether a leaf's hooks may run early, in the middle of a compiled forward's backward.
    hoists_hooks: bool = True
    # Whether to split between repeated blocks. None means where that saves time.
    regional: bool | None = False
    # Whether a graph break splits a backward that has no other reason to be split.
    splits_at_graph_breaks: bool = False
    fallback: Fallback = Fallback.IF_WRONG
    # Whether to look for the reasons to run eagerly before each capture.
    screens: bool = False
    supports_cpp_reducer: bool = False
    # Whether a dynamic size makes the tensors of that size dynamic too.
    has_dynamic_tensors: bool = False
    # Whether Dynamo may trace a hook that changes a Python object, and replay the change.
    traces_side_effects: bool = True
    # Whether to leave a forward's CUDA graphs to run their own backward.
    keeps_cuda_graphs: bool = False
    # Whether to leave a model that is compiled whole to its own backward, if that is best.
    may_pass: bool = False
    # See Note [Checking a compiled segment]
    checks: bool = False

    def nested(self) -> "Policy":
        """The policy for the backward that a reentrant checkpoint starts."""
        never = self.fallback is Fallback.NEVER
        policy = self if never else self._replace(fallback=Fallback.ALWAYS)
        return policy._replace(supports_cpp_reducer=True)
