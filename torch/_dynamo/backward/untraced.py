"""
Runs a backward function or a hook that Dynamo could not trace without a graph break.

Note [Untraced code in a compiled backward]
A backward function or a hook may recompute part of the forward, as every kind of
activation checkpoint does. The recomputation must generate the same random numbers as
the forward, so it must run the way the forward ran: Inductor generates different
numbers than eager from the same seed. Such code always has a graph break, at the latest
where it restores the RNG state, but nothing before the break distinguishes it from
other code.

So a backward function or a hook is either traced completely, or not given to the
backward's compiler at all. Functions in it that the user wrapped in torch.compile are
still compiled.
"""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame

from .. import convert_frame
from ..eval_frame import skip_code
from ..external_utils import call_backward, call_hook
from . import dispatch


# Dynamo still inlines these. If inlining fails, it does not compile them as frames.
skip_code(call_backward.__code__)
skip_code(call_hook.__code__)


def call(fn: Callable[..., Any], *args: Any, function: type | None = None) -> Any:
    """
    Calls fn without the backward's compiler. fn is the backward of the
    autograd.Function `function`, or a hook if that is None.
    """
    run = dispatch.own_run()
    if run is None or not run.in_graph:  # the graph was called without the engine
        return fn(*args)
    # If Function.apply() caused a graph break in a compiled forward, Dynamo compiled
    # the Function's forward as a separate frame. Under eager autograd its backward
    # would run with the Dynamo callback of backward()'s caller, so use that callback
    # here too.
    code = getattr(getattr(function, "forward", None), "__code__", None)
    was_compiled = (
        code is not None
        and code in convert_frame.input_codes
        and not function.__module__.startswith("torch.")
    )
    prior = set_eval_frame(run.caller_callback if was_compiled else None)
    run.in_graph, run.function = False, function
    try:
        return fn(*args)
    finally:
        run.in_graph, run.function = True, None
        set_eval_frame(prior)
