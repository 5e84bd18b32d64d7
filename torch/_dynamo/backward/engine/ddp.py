"""
Tells DDP's reducers of the gradients of a compiled backward.

See Note [DDP under compiled autograd]. The key of the engine's cache does not say which
leaves belong to DDP, so each backward looks for them in the real autograd graph.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TYPE_CHECKING

import torch
from torch.autograd.variable import _compiled_final_callbacks
from torch.nn.parallel.distributed import _live_reducers

from ..graph.nodes import is_leaf
from ..reasons import Kind, Reason
from .fallback import NotCompiled
from .task import call_in_task


if TYPE_CHECKING:
    from .run import Run


def any_exist() -> bool:
    return bool(_live_reducers)


def screen(run: "Run") -> None:
    """Raises for a backward that must not be compiled beside the reducers that exist."""
    if any(reducer.has_mixed_precision for reducer in _live_reducers):
        # It calls the reducer from Python hooks, and orders streams in callbacks.
        raise NotCompiled(Reason(Kind.MIXED_PRECISION))
    if run.policy.supports_cpp_reducer:
        return
    reducers = {r for calls in _find(run.nodes).values() for r, _ in calls}
    if not all(reducer.is_stand_in for reducer in reducers):
        # The engine raises this for use_python_reducer=False.
        raise RuntimeError(
            "Compiled autograd is not compatible with C++ DDP Reducer, please use "
            'torch._dynamo.config.optimize_ddp="python_reducer". Or turn it on with '
            "torch.compiler.compiled_autograd(), which supports both."
        )
    if reducers and run.arguments.create_graph:
        raise NotCompiled(Reason(Kind.CREATE_GRAPH, " and DDP"))


def _find(nodes: Iterable[Any]) -> dict[int, list[tuple[Any, int]]]:
    """Maps id(parameter) to a (reducer, index) for each reducer that waits for it."""
    found: dict[int, list[tuple[Any, int]]] = {}
    reducers = list(_live_reducers)
    for node in nodes:
        if is_leaf(node):
            leaf = node.variable
            for reducer in reducers:
                if (index := reducer.index_of(leaf)) is not None:
                    found.setdefault(id(leaf), []).append((reducer, index))
    return found


def waiting_in(run: "Run", has_task: bool) -> "Waiting | None":
    """`has_task` says whether the graph will run in an eager GraphTask of its own."""
    if not (_live_reducers and run.arguments.accumulate_grad):
        return None
    nodes: Any = run.nodes
    if run.arguments.inputs:
        nodes = filter(torch._C._will_engine_execute_node, nodes)  # type: ignore[attr-defined]
    found = _find(nodes)
    return Waiting(run, found, has_task) if found else None


class Waiting:
    """The parameters whose gradients the reducers are still waiting for."""

    def __init__(
        self, run: "Run", found: dict[int, list[tuple[Any, int]]], has_task: bool
    ) -> None:
        self._run, self._found, self._has_task = run, found, has_task
        self._counts = Counter(r for calls in found.values() for r, _ in calls)

    def tell(self, *leaves: torch.Tensor) -> None:
        """Marks the leaves as ready. This may run a communication hook."""
        for leaf in leaves:
            self._tell(id(leaf))

    def tell_all_but(self, leaves: Sequence[torch.Tensor]) -> None:
        kept = set(map(id, leaves))
        for key in [key for key in self._found if key not in kept]:
            self._tell(key)

    def check_done(self) -> None:
        if self._found:
            raise AssertionError(f"DDP was not told of {len(self._found)} gradients")

    def bucket_ends(self, leaves: Sequence[torch.Tensor]) -> tuple[int, ...]:
        """The positions of the leaves that may complete a bucket."""
        positions: dict[Any, dict[int, int]] = defaultdict(dict)
        for position, leaf in enumerate(leaves):
            for reducer, index in self._found.get(id(leaf), ()):
                positions[reducer][index] = position
        ends = {
            of[index]
            for reducer, of in positions.items()
            for index in reducer.bucket_ends(list(of))
        }
        return tuple(sorted(ends))

    def _tell(self, key: int) -> None:
        for reducer, index in self._found.pop(key, ()):
            self._counts[reducer] -= 1
            if self._has_task or self._counts[reducer]:
                self._run.call_step(reducer._autograd_hook, index)
                continue
            # After its last gradient, the reducer queues a final callback that waits for
            # its buckets. There is no eager GraphTask around this backward to run it, so
            # create one for this call. The callback then runs now, and not at the end.
            callbacks = _compiled_final_callbacks[torch._C._current_graph_task_id()]
            call_in_task(self._run, self._tell_last, reducer, index, callbacks)

    def _tell_last(self, reducer: Any, index: int, callbacks: list[Any]) -> None:
        """
        Calls the reducer for its last gradient. Callbacks that a communication hook
        queues from Python go to `callbacks`, and still run at the end of the backward.
        """
        task = torch._C._current_graph_task_id()
        try:
            _compiled_final_callbacks[task] = callbacks
            self._run.call_step(reducer._autograd_hook, index)
        finally:
            _compiled_final_callbacks.pop(task, None)
