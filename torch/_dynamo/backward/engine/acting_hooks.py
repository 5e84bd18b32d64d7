"""
Finds the hooks and backward functions that act on the backward that calls them.

The eager engine reads a node's hooks when it reaches that node, and knows which node it
is in. A compiled backward has collected all its hooks before it starts, and is in no
node. So it cannot honor code that adds or removes a hook further down the graph, or that
asks for the current node.

Note [Previewing the hooks]
Python first sees the hooks when the engine calls the captured graph, by which time the
saved tensors are released and it is too late to fall back. So on a cache miss the engine
is first called with keep_graph=True, and left as soon as it has shown the hooks. Once a
process has met such a hook, all its backwards are previewed.

What a hook will do can only be guessed at that point, from the names in its code and the
objects that it can reach. A wrong guess costs a fallback. If the guess misses, Watch sees
the change as it happens, and raises.
"""

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from threading import get_ident
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn, TYPE_CHECKING

import torch
from torch.fx import Node
from torch.utils.hooks import _watchers, RemovableHandle

from ..graph import nodes, order
from ..reasons import Kind, Reason
from .fallback import NotCompiled


if TYPE_CHECKING:
    from .run import Run


_ADDS_A_HOOK = {
    "register_hook",
    "register_multi_grad_hook",
    "register_post_accumulate_grad_hook",
    "register_prehook",
    "retain_grad",
}
# The search for what a hook can reach ends after this many objects.
_MAX_OBJECTS = 500
# The order in which the engine calls Python for one node.
_STAGES = (
    "tensor_pre_hook",
    "pre_hook",
    "unpack_hook",
    "backward",
    "post_acc_grad_hook",
    "post_hook",
)

# By the code of a hook or backward function, why it acts on its backward.
_acting: dict[Hashable, Reason] = {}
_searched: set[Hashable] = set()


def reset() -> None:
    _acting.clear()
    _searched.clear()


def any_known() -> bool:
    return bool(_acting)


def screen(hooks: Sequence[Any]) -> None:
    """Raises NotCompiled if an item of `hooks` seems to act on the backward."""
    for item in hooks:
        if reason := _guess(item, hooks):
            raise NotCompiled(reason)


def check_step(item: Any) -> None:
    """Raises if a step that was not previewed would find no current node."""
    reason = _guess(item, ())
    if reason is not None and reason.kind is Kind.CURRENT_NODE:
        _too_late(reason)


def _too_late(reason: Reason) -> NoReturn:
    raise RuntimeError(
        f"Compiled autograd found out too late to run this backward eagerly: {reason}. "
        "Its gradients are incomplete. Run it inside "
        "torch.compiler.compiled_autograd(enabled=False)."
    )


def _guess(item: Any, hooks: Sequence[Any]) -> Reason | None:
    key = nodes.code_of(item)
    if key not in _searched:
        _searched.add(key)
        names, handles = _search(nodes.function_of(item))
        # With grad mode on, it is building a graph of its own to put hooks on.
        adds = bool(names & _ADDS_A_HOOK) and "enable_grad" not in names
        removes = "remove" in names and any(
            sum(hook is other for other in hooks) > (hook is item)
            for hook in map(_hook_of, handles)
        )
        if "_current_autograd_node" in names:
            _acting[key] = Reason(Kind.CURRENT_NODE, nodes.name_of(item))
        elif adds or removes:
            _acting[key] = Reason(Kind.CHANGES_HOOKS, nodes.name_of(item))
    return _acting.get(key)


def _hook_of(handle: RemovableHandle) -> object:
    return (handle.hooks_dict_ref() or {}).get(handle.id, handle)


def _search(fn: Any) -> tuple[set[str], list[RemovableHandle]]:
    """
    Returns the names in the user's code that `fn` can reach, and the handles that it
    can reach by those names.
    """
    names: set[str] = set()
    seen: dict[int, Any] = {}
    namespaces: list[Any] = []
    # The objects that are some method's `self`, and so not something that it calls.
    selves: set[int] = set()
    pending = deque([fn])
    while pending and len(seen) < _MAX_OBJECTS:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)
        if kind is FunctionType:
            package = value.__globals__.get("__name__", "").partition(".")[0]
            if package == "torch" or package in sys.stdlib_module_names:
                continue
            own, variables = set(_names_in(value.__code__)), _closure_of(value)
            selves.add(id(variables.get("self")))
            pending += (*variables.values(), *(value.__defaults__ or ()))
            pending += (value.__kwdefaults__ or {}).values()
            pending += _named(value.__globals__, own)
            for namespace in namespaces:
                pending += _named(namespace, own - names)
            names |= own
        elif kind is MethodType:
            selves.add(id(value.__self__))
            pending += value.__func__, value.__self__
        elif kind in (staticmethod, classmethod):
            pending.append(value.__func__)
        elif kind is functools.partial:
            pending += value.func, *value.args, *value.keywords.values()
        elif issubclass(kind, dict):
            pending += dict.values(value)
        elif kind in (list, tuple, set, deque):
            pending += value
        else:
            for namespace in _namespaces_of(value):
                namespaces.append(namespace)
                pending += _named(namespace, names)
                if id(value) not in selves:
                    pending += _named(namespace, {"__call__"})
    return names, [x for x in seen.values() if type(x) is RemovableHandle]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _closure_of(fn: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _namespaces_of(value: Any) -> list[Any]:
    if issubclass(type(value), type):
        return list(map(vars, value.__mro__))
    try:  # without running the user's __getattr__
        own = [object.__getattribute__(value, "__dict__")]
    except AttributeError:
        own = []
    return [*own, *map(vars, type(value).__mro__)]


def _named(namespace: Any, names: set[str]) -> list[Any]:
    return [namespace[name] for name in sorted(names) if name in namespace]


class Watch:
    """Raises if a step changes the hooks that the rest of its backward was to call."""

    def __init__(self, run: "Run", calls: Sequence[Node], hooks: Sequence[Any]) -> None:
        """`calls` are the nodes of the captured graph that call an item of `hooks`."""
        self._run, self._calls, self._hooks = run, calls, hooks
        # The hooks that were put on some autograd node, and by which step.
        self._on_nodes: list[tuple[RemovableHandle, int]] = []

    def call_graph(self, fn: Any, *args: Any) -> Any:
        try:
            _watchers.append(self)
            result = self._run.call_graph(fn, *args)
        finally:
            if self in _watchers:
                _watchers.remove(self)
        self._check_nodes()
        return result

    def added_to_tensor(self, tensor: torch.Tensor, hook_type: str) -> None:
        if self._is_own():
            position = self._positions.get(order.node_of(tensor), -1)
            self._check((position, _STAGES.index(hook_type)), len(self._run.steps))

    def added_to_node(self, handle: RemovableHandle) -> None:
        if self._is_own():
            self._on_nodes.append((handle, len(self._run.steps)))

    def removed(self, hook: object) -> None:
        if self._is_own():
            for place in self._places_of(hook):
                self._check(place, len(self._run.steps))

    def _is_own(self) -> bool:
        return self._run.thread == get_ident() and bool(self._run.steps)

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        arguments = self._run.arguments
        in_order = order.eager_order(arguments.tensors, arguments.inputs)
        return {node: position for position, node in enumerate(in_order)}

    def _places_of(self, item: object) -> list[tuple[int, int]]:
        """Returns when the eager engine would call `item`, as a position and a stage."""
        return [
            (node.meta["node"], _STAGES.index(node.kwargs.get("hook_type", "backward")))
            for node in self._calls
            if self._hooks[nodes.hook_index(node)] is item
        ]

    def _check(self, place: tuple[int, int], steps_begun: int) -> None:
        """Raises if `place` comes after the last of the first `steps_begun` steps."""
        *earlier, item = self._run.steps[:steps_begun]
        places = self._places_of(item)
        repeats = sum(other is item for other in earlier)
        if place > places[min(repeats, len(places) - 1)]:
            reason = Reason(Kind.CHANGES_HOOKS, nodes.name_of(item))
            _acting[nodes.code_of(item)] = reason
            _too_late(reason)

    def _check_nodes(self) -> None:
        # A handle knows the dict of its hook, but not the node. That is found by putting
        # a hook on each node. Most such dicts died with the graph of a recomputation.
        alive = [(h.hooks_dict_ref(), steps) for h, steps in reversed(self._on_nodes)]
        steps_of = {id(hooks): steps for hooks, steps in alive if hooks is not None}
        for node, position in self._positions.items() if steps_of else ():
            ways = (node.register_prehook, node.register_hook) if node else ()
            for register, stage in zip(ways, ("pre_hook", "post_hook")):
                with register(_nothing) as handle:
                    steps = steps_of.get(id(handle.hooks_dict_ref()))
                if steps is not None:
                    self._check((position, _STAGES.index(stage)), steps)


def _nothing(*grads: Any) -> None:
    pass
