"""
Confines the runtime assertions in a branch of cond or switch to that branch.

Note [What a branch assumes]
The ShapeEnv treats a runtime assertion as true from then on, and asserts it where its
symbol is bound. For a symbol that is bound outside a branch (an "outer" symbol) both
are wrong, because the branch may not run. So all code that runs a branch on symbolic
values does so inside branch_scope():

- An assertion that mentions an outer unbacked symbol is stored in the BranchScope, not
  in the ShapeEnv. insert_deferred_runtime_asserts puts it into the branch's subgraph.
  The ranges and axioms that follow from it are undone when the scope ends.
- An outer symbol is never replaced, because SymNode.expr would then change for values
  that outlive the branch, and tensors cache what they compute from their sizes. The
  equality is applied in ShapeEnv.simplify instead.
- The ShapeEnv learns about backed symbols only from guards. A guard holds for the whole
  program, so it stays. A user's check on backed symbols only becomes a node in the
  branch's subgraph.

Facts about the branch's own symbols stay, because nothing else can refer to them. To
ensure that, a fake tensor's memo of an item() or nonzero() call in a branch expires
when the branch ends.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, TYPE_CHECKING

import sympy

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import is_fake_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves


if TYPE_CHECKING:
    from collections.abc import Generator, Iterable

    from torch.fx.experimental.symbolic_shapes import RuntimeAssert
    from torch.utils._sympy.value_ranges import ValueRanges


# ShapeEnv methods whose caches are never invalidated, because a ShapeEnv normally never
# forgets a fact. They have to be cleared when a branch's facts are undone.
_PERMANENT_CACHES = (
    "_cached_evaluate_expr",
    "_maybe_guard_rel",
    "constrain_symbol_range",
    "guard_or_defer_runtime_assert",
    "guarding_hint_or_throw",
    "has_guarding_hint",
    "size_hint",
)


class _Facts(NamedTuple):
    axioms: dict[sympy.Expr, sympy.Expr]
    divisible: set[sympy.Expr]
    num_guards: int
    num_asserts: dict[sympy.Symbol | None, int]


class BranchScope:
    """See Note [What a branch assumes]"""

    def __init__(self, env: ShapeEnv) -> None:
        self.env = env
        self.parent: BranchScope | None = env._branch
        self.outer_symbols = set(env.var_to_range)
        self.asserts: list[RuntimeAssert] = []
        self.equalities: dict[sympy.Basic, sympy.Basic] = (
            dict(self.parent.equalities) if self.parent else {}
        )
        # Whether the ShapeEnv is now drawing conclusions from a runtime assertion.
        self.assuming = False
        # The outer values that the branch can access. Iterated at most once.
        self.operands: Iterable[object] = ()
        self._facts: _Facts | None = None
        self._ranges: dict[sympy.Symbol, ValueRanges[sympy.Expr]] = {}

    def owns(self, expr: sympy.Basic) -> bool:
        """Whether an assertion of `expr` holds only in this branch."""
        return not self.outer_symbols.isdisjoint(free_unbacked_symbols(expr))

    def skips(self, condition: object) -> bool:
        """
        Whether to keep a user's check from the ShapeEnv, which would guard on it, or
        raise for an example input that does not take this branch.
        """
        if isinstance(condition, torch.SymBool):
            expr = self.env.simplify(condition.node.expr)
            skip = (
                not free_unbacked_symbols(expr)
                or self.env._maybe_evaluate_static(expr) is sympy.false
            )
        else:
            skip = condition is False
        if skip:
            self._save()  # So close() clears the fake tensor cache.
        return skip

    def assume(self, expr: sympy.Basic) -> None:
        """ShapeEnv._maybe_guard_rel, for an assertion on unbacked symbols."""
        if self.owns(expr):
            self._save()
        self.assuming = True
        try:
            self.env._maybe_guard_rel(expr)
        finally:
            self.assuming = False

    def may_refine(self, symbol: sympy.Symbol) -> bool:
        if not self.assuming:
            return True
        if not free_unbacked_symbols(symbol):
            return False
        if symbol in self.outer_symbols:
            self._save()
            self._ranges.setdefault(symbol, self.env.var_to_range[symbol])
        return True

    def takes_equality(self, symbol: sympy.Symbol, value: sympy.Expr) -> bool:
        """
        Records `symbol == value` in this scope, and returns True, if a replacement in
        the ShapeEnv would leak a fact out of the branch.
        """
        env = self.env
        if not self.assuming or symbol in env.replacements:
            return False
        if (
            symbol not in self.outer_symbols
            and not self.owns(value)
            and env.bound_sympy(value).issubset(env.var_to_range[symbol])
        ):
            return False
        self._save()
        value = value.xreplace(self.equalities)
        if symbol not in self.equalities and symbol not in value.free_symbols:
            new = {symbol: value}
            self.equalities = {
                s: v.xreplace(new) for s, v in self.equalities.items()
            } | new
            self._invalidate()
        return True

    def resolved(self, output: Any) -> Any:
        """Applies the branch's equalities to the sizes of one of its fake outputs."""
        if not self.equalities or not isinstance(output, torch.Tensor):
            return output

        def resolve(size: Any) -> Any:
            if not isinstance(size, torch.SymInt):
                return size
            expr: Any = size.node.expr.xreplace(self.equalities)
            return self.env.create_symintnode(expr, hint=None)

        return output.as_strided(
            [resolve(size) for size in output.shape],
            [resolve(stride) for stride in output.stride()],
            resolve(output.storage_offset()),
        )

    def close(self) -> None:
        env, facts = self.env, self._facts
        env._branch = self.parent
        env._expired_symbols.update(
            filter(free_unbacked_symbols, env.var_to_range.keys() - self.outer_symbols)
        )
        if facts is None:
            return
        env.var_to_range.update(self._ranges)
        env.divisible -= {d for d in env.divisible - facts.divisible if self.owns(d)}
        env.axioms = facts.axioms
        env._resimplify_floor_div_axioms = True
        self._invalidate()
        for name in _PERMANENT_CACHES:
            getattr(ShapeEnv, name).cache_clear()
        env.fake_tensor_cache.clear()

        lasting = [guard.expr for guard in env.guards[facts.num_guards :]]
        for key, asserts in env.deferred_runtime_asserts.items():
            lasting += [ra.expr for ra in asserts[facts.num_asserts.get(key, 0) :]]
        for expr in lasting:
            implications: Any = env.get_implications(env.simplify(expr))
            env.axioms.update(implications)
        self._invalidate()

    def _save(self) -> None:
        env = self.env
        if self._facts is None:
            for operand in self.operands:
                _cache_contiguity(operand)
            self._facts = _Facts(
                dict(env.axioms),
                set(env.divisible),
                len(env.guards),
                {key: len(ras) for key, ras in env.deferred_runtime_asserts.items()},
            )

    def _invalidate(self) -> None:
        self.env._var_to_range_version_counter += 1
        self.env._update_version_counter()


def _cache_contiguity(value: object) -> None:
    """
    Computes a fake tensor's contiguity now. The tensor caches the answer, so it must
    not be derived from a branch's assumptions.
    """
    if not isinstance(value, torch.Tensor) or not is_fake_tensor(value):
        return
    if value.layout is not torch.strided or not free_unbacked_symbols(value):
        return
    formats = {4: [torch.channels_last], 5: [torch.channels_last_3d]}
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        for memory_format in [torch.contiguous_format, *formats.get(value.dim(), [])]:
            torch.ops.aten.sym_is_contiguous.default(value, memory_format)


@contextlib.contextmanager
def branch_scope(
    env: ShapeEnv | None, operands: Iterable[object] = ()
) -> Generator[BranchScope | None, None, None]:
    """See Note [What a branch assumes]"""
    if env is None:
        yield None
        return
    scope = env._enter_branch()
    scope.operands = operands
    try:
        yield scope
    finally:
        env._exit_branch()


@contextlib.contextmanager
def outside_branches(env: ShapeEnv) -> Generator[None, None, None]:
    """
    Treats the symbols created in this context as outer symbols. This is for a graph
    input that is first used inside a branch.
    """
    scope, before = env._branch, set(env.var_to_range)
    env._branch = None
    try:
        yield
    finally:
        env._branch = scope
        while scope is not None:
            scope.outer_symbols |= env.var_to_range.keys() - before
            scope = scope.parent


def shape_env_of(operands: Any) -> ShapeEnv | None:
    leaves = tree_leaves(operands)
    for leaf in leaves:
        if isinstance(leaf, torch.SymInt) and isinstance(leaf.node, SymNode):
            return leaf.node.shape_env
    fake_mode = detect_fake_mode(leaves)
    return fake_mode.shape_env if fake_mode else None


@contextlib.contextmanager
def assumptions_of(gm: torch.fx.GraphModule) -> Generator[None, None, None]:
    """Wraps a pass over a subgraph. If that is a branch, assumes its assertions."""
    if not gm.meta.get("is_branch"):
        yield
        return
    graph = gm.graph
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    with branch_scope(shape_env_of(inputs), inputs) as scope:
        target = torch.ops.aten._assert_scalar.default
        for node in graph.find_nodes(op="call_function", target=target):
            condition = getattr(node.args[0], "meta", {}).get("val")
            if (
                scope is not None
                and isinstance(condition, torch.SymBool)
                and not scope.skips(condition)
            ):
                condition.node.expect_true("", 0)
        yield
