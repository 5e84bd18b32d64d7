"""
Decides whether a backward is worth capturing.

Note [The budget for captures]
A capture and its compile cost as much as hundreds of backwards gain. A graph that depends
on the data may never come again, and the engine would capture each one.

So each capture is a debt, counted in nodes, which the nodes that run compiled repay. A
model may have a few graphs in debt, each with a few variants for its sizes and for .grad.
Beyond that, a graph has to earn its capture by recurring, and the bar rises with each
capture that is still unpaid. Graphs are of one model if they share a leaf. A graph whose
leaves have all died counts for every model. So the stages of a pipeline do not count
against each other, and a loop that makes new tensors does not escape.

To turn a backward down takes a look at all its nodes, and a miss adds its key to the
engine's cache for good. So where most backwards from one line are turned down, only a
sample of them is looked at, and before the engine sees them.

Nothing here depends on a clock. All captures for one call of backward(), such as those
for its reentrant checkpoints, count as one.
"""

import dataclasses
import functools
from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple, NoReturn, TYPE_CHECKING

from torch.multiprocessing.reductions import StorageWeakRef

from ... import config
from ..policy import Fallback
from ..reasons import Kind, Reason
from .fallback import NotCompiled
from .snapshot import leaves_of, Snapshot


if TYPE_CHECKING:
    from .run import Run


_RUNS_TO_REPAY = 256
# How often the first graph over the limit has to occur. Each later one needs 4 times more.
_FIRST_BAR, _LAST_BAR = 32, 2048
# The captures of one graph that is in debt, and those of them that were never used again.
_MAX_VARIANTS, _MAX_UNUSED = 12, 6
_MAX_SIGHTINGS = 4096
# A line is sampled once its `refusals` reach this, which three in a row do.
_SAMPLED_AT = 4
_MAX_SKIPS = 64
# The nodes that the misses of one line may add to the engine's cache.
_MAX_LOST_NODES = 200_000


@dataclasses.dataclass(eq=False)
class Account:
    """One graph, in all its variants."""

    snapshot: Snapshot
    leaves: set[StorageWeakRef]
    debt: int = 0
    # The backwards in which it was captured, since it was last out of debt.
    captures: list[int] = dataclasses.field(default_factory=list)
    # Those of them whose capture no later backward has used.
    unused: set[int] = dataclasses.field(default_factory=set)
    grads_keys: set[int] = dataclasses.field(default_factory=set)
    # Whether it has earned a capture or repaid one.
    is_proven: bool = False
    # Whether its model has had a backward turned down.
    is_frozen: bool = False
    # Why its last capture failed.
    failure: Reason | None = None


class Capture(NamedTuple):
    account: Account
    backward: int
    # How it differs from an earlier graph, if there is one.
    change: str


@dataclasses.dataclass
class _Line:
    """A line that starts backwards, of which some were turned down."""

    reason: Reason
    refusals: int = 0
    skips: int = 0
    lost_nodes: int = 0
    recent: deque[Hashable] = dataclasses.field(default_factory=lambda: deque(maxlen=3))


_accounts: dict[int, Account] = {}
_unpaid: list[Account] = []
_backwards: set[int] = set()
_sightings: Counter[Hashable] = Counter()
_lines: dict[Hashable, _Line] = {}


def reset() -> None:
    for state in (_accounts, _unpaid, _backwards, _sightings, _lines):
        state.clear()


class Request:
    """What one backward asks of the budget."""

    def __init__(self, run: "Run") -> None:
        self._id, self._line = run.id, (run.line, run.outer is None)
        self._nodes = run.nodes
        self._snapshot = Snapshot(run.nodes)
        self._account = _accounts.get(self._snapshot.key)
        self._leaves = leaves_of(run.nodes)
        self._is_granted = self._has_earned = False
        outer = run.outer
        while outer is not None:
            self._leaves |= leaves_of(outer.nodes)
            outer = outer.outer

    def may_hit(self) -> bool:
        account = self._account
        if account is None or account.failure is not None:
            return False
        return self._snapshot.grads_key in account.grads_keys

    def decide(self, has_missed: bool) -> None:
        """Raises NotCompiled if the graph is not to be captured."""
        if self._is_granted or self._id in _backwards:
            return
        account, snapshot = self._account, self._snapshot
        limit = config.compiled_autograd_capture_limit
        if len(_backwards) >= (total := config.accumulated_recompile_limit):
            setting = f"torch._dynamo.config.accumulated_recompile_limit={total}"
            self._refuse(Reason(Kind.TOTAL_LIMIT, setting), None, has_missed)
        if account and account.failure and len(account.captures) >= limit:
            self._refuse(account.failure, None, has_missed)
        if not self._is_free(limit):
            key: Hashable = snapshot.key
            if account is not None:  # so the graph as such has recurred, to no avail
                key = key, snapshot.grads_key, snapshot.sizes_key
            if len(_sightings) >= _MAX_SIGHTINGS:
                del _sightings[next(iter(_sightings))]
            _sightings[key] += 1
            excess = len({b for a in self._related for b in a.captures}) - limit
            if _sightings[key] < min(_FIRST_BAR * 4 ** max(excess, 0), _LAST_BAR):
                for related in self._related:
                    related.is_frozen = True
                self._refuse(self._over_budget(limit, key), key, has_missed)
            del _sightings[key]
            self._has_earned = True
        self._is_granted = True

    def charge(self) -> Capture:
        change, snapshot = self._change(), self._snapshot
        account = self._account or Account(snapshot, self._leaves)
        _accounts.pop(snapshot.key, None)
        _accounts[snapshot.key] = account  # as the latest
        account.snapshot, account.leaves = snapshot, self._leaves
        account.failure = None
        account.is_proven |= self._has_earned
        account.grads_keys.add(snapshot.grads_key)
        if self._id not in account.captures:
            account.captures.append(self._id)
        account.unused.add(self._id)
        account.debt += _RUNS_TO_REPAY * len(snapshot.names)
        if account not in _unpaid:
            _unpaid.append(account)
        _backwards.add(self._id)
        return Capture(account, self._id, change)

    @functools.cached_property
    def _related(self) -> list[Account]:
        return [
            account
            for account in _unpaid
            if account is self._account
            or account.leaves & self._leaves
            or all(leaf.expired() for leaf in account.leaves)
        ]

    def _is_free(self, limit: int) -> bool:
        account = self._account
        if account is None:
            return len({related.captures[0] for related in self._related}) < limit
        if account.is_frozen and not account.is_proven:
            return False
        return (
            len(account.unused) < _MAX_UNUSED and len(account.captures) < _MAX_VARIANTS
        )

    def _over_budget(self, limit: int, key: Hashable) -> Reason:
        setting = f"torch._dynamo.config.compiled_autograd_capture_limit={limit}"
        if _sightings[key] > 1 and not any(
            a.leaves & self._leaves for a in self._related
        ):
            return Reason(Kind.BUDGET_SPENT, setting)
        reason, line = Reason(Kind.OVER_BUDGET, setting), _lines.get(self._line)
        if line is not None and line.reason == reason:  # to find the change takes time
            return line.reason
        return Reason(Kind.OVER_BUDGET, setting, self._change())

    def _change(self) -> str:
        snapshot = self._snapshot
        earlier = [a.snapshot for a in reversed(_accounts.values())]
        nearest = max(
            earlier,
            key=lambda old: (old.key == snapshot.key, old.names == snapshot.names),
            default=None,
        )
        return "" if nearest is None else snapshot.change_from(nearest, self._nodes)

    def _refuse(self, reason: Reason, key: Hashable, has_missed: bool) -> NoReturn:
        line = _lines.setdefault(self._line, _Line(reason))
        line.reason, line.refusals = reason, min(2 * line.refusals + 1, _MAX_SKIPS)
        line.lost_nodes += has_missed * len(self._nodes)
        # A graph that has settled is counted each time, so that it soon earns its capture.
        has_settled = key is not None and key in line.recent
        line.recent.append(key)
        if line.refusals >= _SAMPLED_AT and not has_settled:
            line.skips = line.refusals
        raise NotCompiled(reason)


def _line_of(run: "Run") -> _Line | None:
    if _lines and run.policy.fallback is Fallback.ALWAYS:
        return _lines.get((run.line, run.outer is None))
    return None


def reason_to_skip(run: "Run") -> Reason | None:
    """If the backward is to run eagerly without a look at it, returns why."""
    if (line := _line_of(run)) is None or not line.skips:
        return None
    line.skips -= 1
    return line.reason


def screen(run: "Run") -> None:
    """Called before the engine's lookup. Raises NotCompiled for a hopeless backward."""
    line = _line_of(run)
    if line is None:
        return
    is_sampled = line.refusals >= _SAMPLED_AT or line.lost_nodes > _MAX_LOST_NODES
    if is_sampled and not run.request.may_hit():
        run.request.decide(has_missed=False)


def repay(capture: Capture, run: "Run") -> None:
    """Called for each backward that runs the captured graph."""
    if line := _line_of(run):
        line.refusals //= 4
    account = capture.account
    if not _unpaid or run.id == capture.backward:
        return
    account.unused.discard(capture.backward)
    payee = account if account.debt > 0 else _unpaid[0]
    payee.debt -= len(account.snapshot.names)
    if payee.debt <= 0:
        _unpaid.remove(payee)
        payee.is_proven |= payee is account
        payee.debt, payee.is_frozen = 0, False
        payee.captures.clear()
        payee.unused.clear()
