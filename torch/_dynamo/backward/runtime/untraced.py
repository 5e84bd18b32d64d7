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

from ... import convert_frame, external_utils
from ...eval_frame import skip_code
from ..engine import acting_hooks
from ..engine.run import own_run, Phase


# Dynamo still inlines these. If inlining fails, it does not compile them as frames.
skip_code(external_utils._call_user_code.__code__)
skip_code(external_utils.call_backward.__code__)
skip_code(external_utils.call_hook.__code__)
skip_code(external_utils.call_hook_from_backward_state.__code__)
skip_code(external_utils.call_module_hooks_from_backward_state.__code__)


def call(item: Any, fn: Callable[..., Any], *args: Any) -> Any:
    """
    Calls fn without the backward's compiler. `item` is what it stands for in the graph's
    `hooks`: a hook, or the ctx of an autograd.Function.
    """
    run = own_run()
    if run is None or run.phase is not Phase.GRAPH:  # called without the engine
        return fn(*args)
    if run.policy.screens:
        acting_hooks.check_step(item)
    run.steps.append(item)
    # If Function.apply() caused a graph break in a compiled forward, Dynamo compiled
    # the Function's forward as a separate frame. Under eager autograd its backward
    # would run with the Dynamo callback of backward()'s caller, so use that callback
    # here too.
    function = getattr(type(item), "_forward_cls", None)
    code = getattr(getattr(function, "forward", None), "__code__", None)
    was_compiled = (
        code is not None
        and code in convert_frame.input_codes
        and not function.__module__.startswith("torch.")
    )
    callback = run.caller_callback if was_compiled else None
    return run.call_step(fn, *args, function=function, callback=callback)
