"""
Limits how often a backward is captured, and logs why it is captured again.

The engine's cache has no size limit. Its key contains every Python number that a node
has saved, so a clamp bound or a rate that changes in every iteration causes a new
capture and compile in every iteration.

The limits count the backward calls that the user makes. All the captures that one call
needs for its reentrant checkpoints count as one.
"""

import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn

from torch._logging import getArtifactLogger

from ... import config
from ..reasons import Kind, Reason
from .fallback import NotCompiled, user_frame


recompiles_log = getArtifactLogger(__name__, "recompiles")

# Each miss permanently adds its key to the engine's cache, even if the graph is not
# captured. So after this many misses in a row, a graph is no longer looked up.
_MAX_MISSES = 32
# Recognizing such a graph takes a traversal of the autograd graph. That is done only
# for this many backwards after a capture was denied.
_EARLY_CHECKS = 16
_LIMIT = "torch._dynamo.config.compiled_autograd_capture_limit"


@dataclasses.dataclass
class Record:
    """The history of all autograd graphs that have the same sequence of node names."""

    # The non-tensor values that each node had saved at the last capture.
    saved: list[dict[str, str]]
    backwards: set[int] = dataclasses.field(default_factory=set)
    repeats: bool = False
    misses: int = 0
    # Why the last capture failed, or why there will be no more.
    reason: Reason | None = None

    def note_run(self, backward: int) -> None:
        self.misses = 0
        self.repeats |= backward not in self.backwards


_records: dict[tuple[str, ...], Record] = {}
_seen_once: deque[int] = deque(maxlen=1024)
_early_checks = 0


def reset() -> None:
    global _early_checks
    _records.clear()
    _seen_once.clear()
    _early_checks = 0


def is_logged() -> bool:
    return recompiles_log.isEnabledFor(logging.DEBUG)


def wants_early_check() -> bool:
    return _early_checks > 0


def check_early(nodes: Sequence[Any], backward: int) -> None:
    """
    Called before the engine's cache lookup. Raises NotCompiled for a graph that would
    not be captured anyway.
    """
    global _early_checks
    _early_checks -= 1
    names = _names(nodes)
    if (record := _records.get(names)) is None:
        _check_new(names, backward)
    elif record.misses >= _MAX_MISSES and record.reason is not None:
        _fall_back(record.reason)


def admit(nodes: Sequence[Any], backward: int, limited: bool) -> Record:
    """
    Called for each miss in the engine's cache. Raises NotCompiled if the graph should
    not be captured.
    """
    names = _names(nodes)
    record = _records.get(names)
    limit = config.compiled_autograd_capture_limit
    if record is None:
        if limited:
            _check_new(names, backward)
        change = _other_nodes(names)
        repeats = hash(names) in _seen_once
        record = _records[names] = Record(list(map(_saved, nodes)), repeats=repeats)
    else:
        saved = list(map(_saved, nodes))
        change = _other_values(names, record.saved, saved)
        if limited and len(record.backwards - {backward}) >= limit:
            record.misses += 1
            if record.reason is None:
                record.reason = Reason(Kind.CAPTURE_LIMIT, f"{_LIMIT}={limit}", change)
            _fall_back(record.reason)
        record.saved, record.reason = saved, None
        record.repeats |= backward not in record.backwards
    record.backwards.add(backward)
    if change:
        line = user_frame()[1]
        recompiles_log.debug("Capturing the backward at %s again: %s", line, change)
    return record


def _check_new(names: tuple[str, ...], backward: int) -> None:
    """
    Raises NotCompiled if a graph that was never captured is over a limit. Once too many
    graphs were seen only once, a new one is captured on its second occurrence.
    """
    earlier = {b for r in _records.values() for b in r.backwards} - {backward}
    if len(earlier) >= (limit := config.accumulated_recompile_limit):
        setting = f"torch._dynamo.config.accumulated_recompile_limit={limit}"
        _fall_back(Reason(Kind.TOTAL_LIMIT, setting))
    single = {b for r in _records.values() if not r.repeats for b in r.backwards}
    limit = config.compiled_autograd_capture_limit
    if len(single & earlier) >= limit and hash(names) not in _seen_once:
        _seen_once.append(hash(names))
        _fall_back(Reason(Kind.NEVER_AGAIN, f"{_LIMIT}={limit}", _other_nodes(names)))


def _fall_back(reason: Reason) -> NoReturn:
    global _early_checks
    _early_checks = _EARLY_CHECKS
    raise NotCompiled(reason)


def _names(nodes: Sequence[Any]) -> tuple[str, ...]:
    return tuple(node.name() for node in nodes)


@functools.lru_cache(maxsize=1024)
def _constants(kind: type) -> list[str]:
    """Returns the _saved_* attributes of a node type, except tensors and sizes."""
    names = [n for n in dir(kind) if n.startswith("_saved_") and "_sym_" not in n]
    return [name for name in names if not hasattr(kind, f"_raw{name}")]


def _saved(node: Any) -> dict[str, str]:
    if hasattr(node, "_forward_cls"):
        return {"class id": str(node._autograd_function_id)}
    if hasattr(node, "variable"):
        return {".grad": "None" if node.variable.grad is None else "a tensor"}
    names = _constants(type(node))
    return {name.removeprefix("_saved_"): repr(getattr(node, name)) for name in names}


def _other_values(
    names: Sequence[str], old: list[dict[str, str]], new: list[dict[str, str]]
) -> str:
    changes = {
        (name, key): f"the {key} of {name} went from {before.get(key)} to {value}"
        for name, before, after in zip(names, old, new)
        for key, value in after.items()
        if before.get(key) != value
    }
    return "; ".join(list(changes.values())[:3]) or "its sizes, dtypes or hooks changed"


def _other_nodes(names: tuple[str, ...]) -> str:
    if not _records:
        return ""
    last = next(reversed(_records))
    for old, new in zip((*last, "nothing"), (*names, "nothing")):
        if old != new:
            return f"it has {new} where the last new graph had {old}"
    raise AssertionError("the graph is not new")
