"""
Keeps fullgraph=True from compiling only parts of a function whose frame is skipped.

A skipped frame runs eagerly, and Dynamo compiles the functions that it calls, each as a
graph of its own. The skip is stored in C++, which then never calls Dynamo for the frame,
so skip_code also leaves a mark here for the wrapper to find.
"""

import dataclasses
import functools
import inspect
from types import CodeType
from typing import Any

import torch

from .utils import ExactWeakKeyDictionary


@dataclasses.dataclass(slots=True)
class CodeMark:
    name: str
    is_skipped: bool = False
    is_fullgraph_entry: bool = False

    def error(self) -> RuntimeError:
        return RuntimeError(
            "torch.compile with fullgraph=True found no compiled frames for "
            f"{self.name}, because its code is marked to be skipped. Remove the "
            "skip, or pass fullgraph=False to compile the functions that it calls."
        )


_marks = ExactWeakKeyDictionary()


def mark_of(code: CodeType) -> CodeMark:
    if code not in _marks:
        _marks[code] = CodeMark(code.co_qualname)
    return _marks[code]


def is_fullgraph_entry(code: CodeType) -> bool:
    return code in _marks and _marks[code].is_fullgraph_entry


def note_fullgraph_entry(fn: Any) -> CodeMark | None:
    """The mark of the frame that has to be compiled for fn to be one graph."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    module = getattr(fn, "__self__", None)
    if isinstance(module, torch.nn.Module) and fn.__name__.endswith("call_impl"):
        fn = inspect.getattr_static(module, "forward")
    if inspect.ismethod(fn):
        fn = fn.__func__
    if not inspect.isfunction(fn):
        return None
    mark = mark_of(fn.__code__)
    mark.is_fullgraph_entry = True
    return mark
