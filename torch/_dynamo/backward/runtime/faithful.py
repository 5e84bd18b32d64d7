"""
Stops Dynamo from tracing a hook or backward function that tracing could change.

Note [Faithful tracing in a compiled backward]
The user asked to compile a backward, and not the Python that it calls, which often comes
from a library. Dynamo traces more than it can reproduce: it draws from `random` once,
replaces NumPy with torch, skips an lru_cache, and moves kernels out of their try block.
So that Python is traced only while it stays a plain function of tensors:

- Each object that it reads is data, Python code that Dynamo inlines and that is checked
  in turn, or part of torch or of Python's pure builtins.
- It changes no Python object that outlives the call, apart from its ctx and a .grad.
  Dynamo would make the change after the whole graph, and guard on the old state.
- None of its kernels runs where it could catch their error.
- It uses a tensor for its values, and leaves its storage and its hooks alone.

Dynamo calls the checks below as it traces. If one fails, the code becomes a step, also
with fullgraph=True. After a graph break it is too late to split, and so it is another
graph break, which has the same effect. See Note [Untraced code in a compiled backward].
"""

import functools
import os
import types
from typing import Any, NoReturn

import torch
from torch._guards import Source, TracingContext
from torch.utils.hooks import RemovableHandle

from ... import external_utils, graph_break_hints, polyfills
from ...exc import unimplemented
from ...source import get_local_source_name
from ..reasons import Kind, Reason
from .dynamo import current_request, NotTraced


_TORCH = os.path.dirname(torch.__file__) + os.sep
_POLYFILLS = os.path.dirname(polyfills.__file__) + os.sep
# The functions through which a graph calls the user's code.
_ENTRIES = {
    external_utils._call_user_code.__code__,
    external_utils.FakeCompiledAutogradEngine.exec_final_callbacks.__code__,
}
# The packages whose C functions and types have no state that Dynamo cannot see.
_PURE_PACKAGES = {
    "builtins",
    "collections",
    "itertools",
    "math",
    "operator",
    "torch",
    "types",
    "typing",
    "weakref",
}
# The exceptions to that in torch, and the methods that go behind a tensor's values.
_STATEFUL = torch.Generator, torch.Stream, torch.Event, torch._C.StorageBase
_BEHIND_THE_VALUES = {
    "backward",
    "numpy",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "untyped_storage",
}


def check_value(output: Any, value: object, tracker: Any) -> None:
    """Called for each object that Dynamo reads. `tracker` is its VariableTracker."""
    if current_request() is None or not _is_the_users(output, tracker.source):
        return
    if not _is_plain(value, tracker):
        named = value if isinstance(value, (type, *_FUNCTIONS)) else type(value)
        _refuse(Kind.EMULATED, named.__qualname__)


def _is_the_users(output: Any, source: Source | None) -> bool:
    """Whether an object came with a hook, or the user's code reads it. torch's are trusted."""
    if source and get_local_source_name(source) in ("hooks", "packed_data"):
        return True
    # A polyfill stands for a builtin, so it reads on behalf of its caller.
    for frame in reversed(_frames(output)):
        filename = frame.f_code.co_filename
        if not filename.startswith(_POLYFILLS):
            return frame.f_code in _ENTRIES or not filename.startswith(_TORCH)
    return False


def check_side_effect(output: Any, item: Any, attribute: str = "") -> None:
    """Called before Dynamo records a change to the VariableTracker `item`."""
    request = current_request()
    if request is None or request.run.policy.traces_side_effects or not _frames(output):
        return
    # Deferred because those modules import this one.
    from ...variables.base import AttributeMutationExisting, ValueMutationExisting
    from ...variables.user_defined import UserDefinedObjectVariable

    existing = AttributeMutationExisting, ValueMutationExisting
    if not isinstance(item.mutation_type, existing):
        return
    if item.is_tensor() and attribute == "grad":
        return
    changed = item.value if isinstance(item, UserDefinedObjectVariable) else None
    if not issubclass(type(changed), torch._C._FunctionBase):
        _refuse(Kind.SIDE_EFFECT)


def check_node(output: Any, kind: str, target: Any) -> None:
    """Called before Dynamo adds a node to its graph."""
    frames = _frames(output)
    if not frames or kind in ("placeholder", "get_attr"):
        return
    for frame in frames:
        if not frame.f_code.co_filename.startswith(_TORCH) and _may_catch(frame):
            _refuse(Kind.HANDLER)
    if target is torch._assert_async:  # what Dynamo makes of an assert
        _refuse(Kind.EMULATED, "assert")


def check_tensor_method(output: Any, name: str) -> None:
    if name in _BEHIND_THE_VALUES and _frames(output):
        _refuse(Kind.EMULATED, f"Tensor.{name}")


def check_data(output: Any) -> None:
    # A traced write through .data bumps the tensor's version. An assignment to it changes
    # which inputs of the graph share a storage, and AOTAutograd cannot follow that.
    if _frames(output):
        _refuse(Kind.EMULATED, "Tensor.data")


def _frames(output: Any) -> list[Any]:
    """The frames that Dynamo is tracing, from the graph's call of the user's code on."""
    if current_request() is not None:
        for i, frame in enumerate(output._current_tx):
            if frame.f_code in _ENTRIES:
                return output._current_tx[i:]
    return []


def _refuse(kind: Kind, subject: str = "") -> NoReturn:
    reason, request = Reason(kind, subject), current_request()
    if request is not None and request.may_stop:
        raise NotTraced(reason, request.graph.node_in(TracingContext.extract_stack()))
    unimplemented(
        gb_type="Python in a compiled backward that tracing could change",
        context=str(reason),
        explanation="Compiled autograd traces a hook or a backward function only if it "
        "is a plain function of tensors. Otherwise it runs that code eagerly.",
        hints=[*graph_break_hints.FUNDAMENTAL],
    )


_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, types.MethodType


def _is_plain(value: Any, tracker: Any) -> bool:
    # Deferred because that package imports this module.
    from ... import variables

    if isinstance(tracker, variables.SkipFunctionVariable):  # a call is a graph break
        return True
    if type(value) not in _FUNCTIONS:
        return _is_plain_class(_class_of(value))
    owner = getattr(value, "__self__", None)
    if owner is not None and type(owner) is not types.ModuleType:
        return _is_plain_class(_class_of(owner))
    traced = variables.UserFunctionVariable, variables.TorchInGraphFunctionVariable
    return isinstance(tracker, traced) or _is_pure(value) or value is functools.reduce


def _class_of(value: Any) -> type:
    return value if issubclass(type(value), type) else type(value)


def _is_pure(value: Any) -> bool:
    return str(value.__module__).partition(".")[0].lstrip("_") in _PURE_PACKAGES


def _is_plain_class(cls: type) -> bool:
    if issubclass(cls, (*_STATEFUL, RemovableHandle)):
        return False
    # A class of torch may have any base. Another must be written in Python.
    known = (c for c in cls.__mro__ if _is_pure(c) or c is functools.partial)
    covered = {base for c in known for base in c.__mro__}
    return all(base in covered or not _is_written_in_c(base) for base in cls.__mro__)


def _is_written_in_c(cls: type) -> bool:
    slots = types.WrapperDescriptorType, types.MethodDescriptorType
    return any(
        type(member) in slots and member.__objclass__ is cls
        for member in vars(cls).values()
    )


def _may_catch(frame: Any) -> bool:
    """Whether an error at the frame's current instruction would reach a handler."""
    if frame.active_generic_context_managers:
        return True
    # Dynamo knows the other context managers, such as no_grad, which let an error pass.
    with_blocks = {block.target for block in frame.block_stack}
    entry = frame.current_instruction.exn_tab_entry
    while entry is not None:
        # Comprehensions and generators have entries too, which only clean up.
        if entry.target.opname == "PUSH_EXC_INFO" and entry.target not in with_blocks:
            return True
        entry = entry.target.exn_tab_entry
    return False
