"""
Chooses the program for each call of a captured graph, and learns which nodes are steps.

A node is a step once Dynamo has failed or refused to trace it. That happens when its
segment is first called, and before any of the segment has run. So the rest of the
backward is planned again, and goes on from there.
"""

import functools
import logging
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from torch._logging import getArtifactLogger
from torch.fx import GraphModule, Node

from ..engine import ddp
from ..engine.fallback import graph_break_log, user_frame
from ..engine.run import Run
from ..graph import nodes
from ..graph.sizes import DynamicSizes, Pattern
from ..plan.planner import (
    callee,
    describe,
    Frames,
    frames_of,
    is_reentrant_checkpoint,
    Plan,
    Planner,
)
from ..plan.slots import Slots
from ..policy import CompilerFn
from ..reasons import Kind, Reason
from .check import cannot_run_twice
from .compilers import default_compiler, DefaultCompiler
from .executor import Executor, Stopped


program_log = getArtifactLogger(__name__, "compiled_autograd")


def _runs_twice(run: Run) -> bool:
    """A segment runs again for check=True, or when it is differentiated."""
    return run.policy.checks or (run.arguments.create_graph and run.policy.screens)


class Programs:
    """The programs of one captured graph. There is one Executor for each Plan."""

    def __init__(
        self, gm: GraphModule, sizes: DynamicSizes, inputs_to_move: Sequence[int]
    ) -> None:
        self._gm, self._sizes, self._inputs_to_move = gm, sizes, inputs_to_move
        self._planner = Planner(gm.graph)
        self._slots = Slots(gm, self._planner.graph)
        # The size pattern that the executors were built for.
        self._pattern = sizes.pattern
        self._executors: dict[Plan, Executor] = {}
        self._is_reentrant = any(map(is_reentrant_checkpoint, gm.graph.nodes))
        self._first_compiler: CompilerFn | None = None
        # Why each callee is a step, and the compiler with which that was last checked.
        self._steps: dict[Hashable, Reason] = {
            nodes.callee(n): n.meta["reason"]
            for n in gm.graph.nodes
            if "reason" in n.meta
        }
        self._steps_are_for: CompilerFn | None = None

    def compile_if_whole(self, run: Run) -> None:
        """
        Calls the compiler during the capture, if the graph will not be split. If it
        raises at that point, the autograd graph is left unchanged.
        """
        has_steps = self._steps or _runs_twice(run)
        may_be_split = has_steps or any(map(nodes.is_unpack, self._gm.graph.nodes))
        if not (may_be_split or run.policy.splits_at_graph_breaks or ddp.any_exist()):
            compiler = self._compiler(run)
            plan = self._plan(run, compiler, (), (), None)
            self._executor(plan, ()).compile_if_whole(compiler)

    def __call__(self, run: Run, waiting: ddp.Waiting | None, *args: Any) -> Any:
        inputs, all_sizes, scalars, hooks, packed = args
        sizes = self._sizes.distinct(all_sizes)
        if self._pattern is not self._sizes.pattern:
            self._pattern = self._sizes.pattern
            self._executors.clear()
        pattern = self._pattern  # which a nested backward may replace
        compiler = self._compiler(run)
        frames = frames_of(packed) if packed else ()
        buckets = None if waiting is None else self._buckets(run, waiting, inputs)
        plan = self._plan(run, compiler, frames, hooks, buckets)
        executor = self._executor(plan, hooks)

        for i in self._inputs_to_move if executor.whole else ():
            inputs[i] = inputs[i].pin_memory().cuda(non_blocking=True)
        values = self._slots.take(inputs)
        done: set[Node] = set()
        while True:
            if executor.notes:
                run.row.note("Step", executor.notes)
            try:
                return executor(
                    values, sizes, scalars, hooks, packed, run, compiler, waiting
                )
            except Stopped as e:
                if not self._blame(e, hooks):
                    e.give_up()
                done |= e.done
            plan = self._plan(run, compiler, frames, hooks, buckets)
            executor = self._executor(plan, hooks)
            if done or pattern is not self._pattern:
                notes = executor.notes
                executor = self._make_executor(plan, pattern, done)
                executor.notes = notes

    def _compiler(self, run: Run) -> CompilerFn:
        compiler_fn = run.policy.compiler_fn
        if compiler_fn is default_compiler:
            return DefaultCompiler.current()
        if run.policy.keeps_first_compiler:
            if self._first_compiler is None:
                self._first_compiler = compiler_fn
            return self._first_compiler
        return compiler_fn

    def _plan(
        self,
        run: Run,
        compiler: CompilerFn,
        frames: Frames,
        hooks: Sequence[Any],
        buckets: tuple[int, ...] | None,
    ) -> Plan:
        has_checkpoints = bool(frames) or self._is_reentrant or run.outer is not None
        if not has_checkpoints and compiler != self._steps_are_for:
            # With fullgraph=True, the new one has to raise where Dynamo failed.
            failures = Kind.GRAPH_BREAK, Kind.ERROR
            self._steps = {
                k: r for k, r in self._steps.items() if r.kind not in failures
            }
            self._steps_are_for = compiler
        steps: frozenset[Node] = frozenset()
        if self._steps:
            steps = self._planner.find(self._steps, frames, hooks)
        if _runs_twice(run):
            steps |= self._with_effects
            if run.arguments.create_graph:  # which needs the leaf itself
                steps = steps.union(nodes.accumulations(self._planner.graph))
        regional = run.policy.regional
        default: Any = compiler  # the only one for which regional stays None
        if regional is None and (
            not self._planner.is_long or default.needs_whole_graph()
        ):
            regional = False
        return Plan(frames, has_checkpoints, steps, regional, buckets)

    def _executor(self, plan: Plan, hooks: Sequence[Any]) -> Executor:
        executor = self._executors.get(plan)
        if executor is None:
            executor = self._make_executor(plan, self._pattern, ())
            self._executors[plan] = executor
            executor.notes = self._explain(plan, hooks)
            if plan.frames or self._is_reentrant:
                graph_break_log.debug(
                    "The backward at %s recomputes its checkpoints eagerly, between segments",
                    user_frame()[1],
                )
            if program_log.isEnabledFor(logging.INFO):
                text = describe(executor.parts, hooks, self._steps)
                program_log.info("The backward at %s runs:\n%s", user_frame()[1], text)
        return executor

    def _explain(self, plan: Plan, hooks: Sequence[Any]) -> list[str]:
        texts = [
            f"{nodes.label(node, hooks)}: {reason}"
            for node in sorted(plan.steps)
            if (reason := self._steps.get(callee(node, hooks)))
        ]
        if plan.frames or self._is_reentrant:
            texts.append("each checkpoint is recomputed eagerly")
        return list(dict.fromkeys(texts))

    def _make_executor(
        self, plan: Plan, pattern: Pattern, done: Collection[Node]
    ) -> Executor:
        parts = self._planner.program(plan, done)
        return Executor(
            self._gm,
            self._slots,
            parts,
            self._planner.forms,
            pattern,
            self._planner.is_whole(plan, parts),
            plan.has_checkpoints,
        )

    def _blame(self, stop: Stopped, hooks: Sequence[Any]) -> bool:
        """
        Makes a step of the node at which Dynamo stopped. If that is not known, does so
        for all Python code in the segment. Returns whether any of these is new.
        """
        # If a getitem or validate_outputs fails, the cause is what produced its input.
        if stop.culprit is not None and not nodes.is_bookkeeping(stop.culprit):
            suspects = [stop.culprit]
        else:
            suspects = list(filter(nodes.is_python, stop.part.nodes))
        known = len(self._steps)
        for node in suspects:
            if (key := callee(node, hooks)) not in self._steps:
                self._steps[key] = stop.reason
                graph_break_log.debug(
                    "In a compiled backward, %s runs eagerly: %s",
                    nodes.label(node, hooks),
                    stop.reason,
                )
        return len(self._steps) > known

    @functools.cached_property
    def _with_effects(self) -> frozenset[Node]:
        """See Note [Checking a compiled segment]"""
        graph = self._planner.graph.nodes
        return frozenset(node for node in graph if cannot_run_twice(node, self._gm))

    @functools.cached_property
    def _leaves(self) -> list[int]:
        """The index in `inputs` of each leaf, in the order of accumulation."""
        lasts = (n for n in nodes.accumulations(self._gm.graph) if "node" in n.meta)
        return [node.args[0].args[1] for node in lasts]

    def _buckets(self, run: Run, waiting: ddp.Waiting, inputs: Any) -> tuple[int, ...]:
        leaves = [inputs[index] for index in self._leaves]
        # The graph has no accumulation for a leaf that is known to get no gradient.
        waiting.tell_all_but(leaves)
        if self._is_reentrant or run.outer is not None:
            return ()  # a bucket spans several nested backwards
        return waiting.bucket_ends(leaves)
