"""
Keeps a fullgraph=True call from reusing what Dynamo did under fullgraph=False.

Note [One cache for both fullgraph modes]
Both modes share the cache of a code object, so that a frame without graph breaks is
compiled once. Two results are valid for one mode only:

- Compiled code that has a graph break. It gets a guard on the mode.
- The decision to stop compiling a frame, because it has a graph break in a loop, has no
  ops, or has hit the recompile limit. Dynamo stores that as the code object's
  FrameExecStrategy, and C++ then never calls Dynamo for the frame, in either mode. That
  is the fastest way to skip a frame, so it is kept until a fullgraph=True wrapper of
  the code is created. The strategy is then reset, and this module applies the decision
  to fullgraph=False calls only.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import (
    get_eval_frame_isolate_recompiles_id,
    set_code_exec_strategy,
)
from torch._guards import CompileId

from .code_context import code_context
from .eval_frame import dynamo_tls
from .exc import Unsupported
from .guards import GuardManagerWrapper
from .types import (
    CacheEntry,
    ConvertFrameReturn,
    DynamoFrameType,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from .utils import ExactWeakKeyDictionary


_RAN_BEFORE = (
    "\n\nThis function has already run with fullgraph=False. Earlier releases of PyTorch "
    "reused that result for this call, graph breaks included, so it only ever worked by "
    "luck of the order of calls. Remove the graph break, or pass fullgraph=False to keep "
    "the old behavior."
)

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# The code objects that a fullgraph=True wrapper enters first. Kept across reset().
_entry_codes = ExactWeakKeyDictionary()


def note_fullgraph_wrapper(fn: Callable[..., Any]) -> None:
    for code in _first_frames(fn):
        _entry_codes[code] = True
        if "given_up" in _context(code):
            default = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
            set_code_exec_strategy(code, default)


def note_graph_break(code: CodeType) -> None:
    code_context.get_context(code)["has_graph_break"] = True


def explain(error: Unsupported, code: CodeType) -> None:
    context = _context(code)
    if dynamo_tls.fullgraph and ("has_graph_break" in context or "given_up" in context):
        error.args = (f"{error.args[0]}{_RAN_BEFORE}", *error.args[1:])


def recall(code: CodeType, cache_entry: CacheEntry | None) -> ConvertFrameReturn | None:
    """The earlier result for a frame that hit the recompile limit and still has entries."""
    result = _context(code).get("given_up")
    if result is None or _is_skip(result) or cache_entry is None:
        return None
    return result if _is_shared_partial_mode() else None


def confine(result: ConvertFrameReturn, frame: DynamoFrameType) -> ConvertFrameReturn:
    """Limits a decision to stop compiling a frame to fullgraph=False, where needed."""
    if (
        not _is_shared_partial_mode()
        or not result.apply_to_code
        or result.frame_exec_strategy.cur_action == FrameAction.DEFAULT
    ):
        return result

    code = frame.f_code
    code_context.get_context(code)["given_up"] = result
    if code not in _entry_codes:
        return result
    if _is_skip(result) and not code.co_flags & _RESUMABLE:
        return _run_eagerly_in_this_mode(frame)
    # A cache entry would shadow the others, so we are asked again on every miss.
    return dataclasses.replace(result, apply_to_code=False)


def _is_shared_partial_mode() -> bool:
    # An isolated region keeps its own FrameExecStrategy, and has one mode.
    return not dynamo_tls.fullgraph and get_eval_frame_isolate_recompiles_id() < 0


def _context(code: CodeType) -> Any:
    return code_context.get_context(code) if code_context.has_context(code) else {}


def _is_skip(result: ConvertFrameReturn) -> bool:
    strategy = result.frame_exec_strategy
    actions = strategy.cur_action, strategy.recursive_action
    return actions == (FrameAction.SKIP, FrameAction.DEFAULT)


def _run_eagerly_in_this_mode(frame: DynamoFrameType) -> ConvertFrameReturn:
    """A cache entry with the frame's own bytecode, and no guard but the mode's."""
    guards = GuardManagerWrapper()
    guards.add_fullgraph_guard(False)
    guards.global_scope, guards.closure_vars = {"G": frame.f_globals}, {}
    guards.finalize()
    compile_id = CompileId(frame_id=-1, frame_compile_id=0)
    # A copy, since the code object owns its entries and would never be freed.
    code = frame.f_code.replace()
    return wrap_guarded_code(
        GuardedCode(code, guards, compile_id, "Torch-Skipped Region")  # type: ignore[arg-type]
    )


def _first_frames(fn: Any) -> Iterator[CodeType]:
    """The code that a call of fn may reach before any frame that Dynamo traces."""
    pending = [fn]
    seen: dict[int, Any] = {}
    while pending:
        fn = pending.pop()
        if id(fn) in seen:
            continue
        seen[id(fn)] = fn
        if isinstance(fn, functools.partial):
            pending.append(fn.func)
        elif inspect.ismethod(fn):
            module = fn.__self__
            pending.append(fn.__func__)
            if isinstance(module, torch.nn.Module) and fn.__name__.endswith(
                "call_impl"
            ):
                pending.append(inspect.getattr_static(module, "forward"))
                pending += module._forward_pre_hooks.values()
                pending += module._forward_hooks.values()
        elif inspect.isfunction(fn):
            yield fn.__code__
            pending.append(getattr(fn, "__wrapped__", None))
