"""
Runs the user code of a compiled backward that Dynamo could not trace whole.

Note [Untraced code in a compiled backward]
A backward or a hook may recompute part of the forward, as every kind of activation
checkpoint does. The recomputation has to draw the forward's random numbers again, and
so has to run the way that the forward ran: Inductor draws other numbers than eager does
from the same seed. Such code always has a graph break, at the latest where it restores
the generator, but nothing before the break tells it from other code.

So a backward or a hook is either traced whole, or is not given to the backward's
compiler at all. Functions in it that the user has compiled still compile themselves.
"""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame

from .. import convert_frame
from ..eval_frame import skip_code
from ..external_utils import call_backward, call_hook
from . import dispatch


# Dynamo still inlines these, but if that fails, it does not compile them as frames.
skip_code(call_backward.__code__)
skip_code(call_hook.__code__)


def call(fn: Callable[..., Any], *args: Any, function: type | None = None) -> Any:
    """Calls fn outside the graph. It is the backward of `function`, or else a hook."""
    run = dispatch.own_run()
    if run is None or not run.in_graph:  # a captured graph, called directly
        return fn(*args)
    # A Function whose apply() broke a compiled forward had its own forward compiled as
    # a frame. Under eager autograd its backward then meets the caller's Dynamo too.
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
