"""
Decides on each call whether a captured backward runs as one graph, or split into parts.

The key of the C++ cache does not say which saved tensors belong to a checkpoint, or
which functions the hooks are. So each call inspects its own arguments and makes a _Plan
from them. There is one Executor for each plan. See
Note [Segments and steps in a compiled backward].
"""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.nn.parallel.distributed import _DDPSink
from torch.utils.checkpoint import _Holder, CheckpointFunction

from ..external_utils import call_accumulate_grad, call_hook
from ..utils import get_optimize_ddp_mode
from . import calls, cuts, ddp_steps, program, reducers, segments
from .compilers import CompiledVersions, CompilerChoice, DefaultCompiler
from .dispatch import Run
from .executor import Executor, Slots, Stopped
from .fallback import graph_break_log, user_frame
from .scope import CompilerFn
from .sizes import DynamicSizes, Pattern, with_pattern
from .tracing import NotTraced, Request


# The functions that Dynamo failed to trace in a backward that has checkpoints, or in
# the nested backward of a checkpoint. Shared by all such backwards.
_untraceable: set[Hashable] = set()


def reset() -> None:
    _untraceable.clear()
    segments.reset()


class _Plan(NamedTuple):
    # For each item of packed_data, the index of the checkpoint that saved it, or None.
    frames: tuple[int | None, ...]
    has_checkpoints: bool
    regional: bool | None
    steps: frozenset[Node]
    # The positions of the leaves that complete a DDP bucket. None without DDP, and
    # empty if any leaf may complete one.
    buckets: tuple[int, ...] | None


class CapturedBackward:
    def __init__(self, gm: GraphModule, sizes: DynamicSizes) -> None:
        self._gm, self._sizes = gm, sizes
        # The size pattern that self._whole and self._executors were built for.
        self._pattern = sizes.pattern
        self._whole: CompiledVersions | None = None
        self._compilers = CompilerChoice()
        nodes = gm.graph.nodes
        self.has_reentrant_checkpoint = any(map(_is_reentrant_checkpoint, nodes))
        self._has_unpack_hooks = any(map(calls.is_unpack, nodes))
        stores = gm.graph.find_nodes(op="call_function", target=call_accumulate_grad)
        self._leaves = [_index(node.args[0]) for node in stores]
        self._executors: dict[_Plan, Executor | None] = {}
        # What Dynamo failed to trace when there are no checkpoints. It is cleared when
        # the compiler changes, because one with fullgraph=True has to raise instead.
        self._untraceable: set[Hashable] = set()
        self._judged_by: CompilerFn | None = None
        self._whole_may_split = True

    def compile_if_whole(self, run: Run) -> None:
        """
        Calls the compiler during the capture, if the graph will not be split. If it
        raises at that point, the autograd graph is left unchanged.
        """
        compiler = self._compilers.choose(run.scope)
        may_be_cut = self._has_unpack_hooks or reducers.any_exist()
        if not may_be_cut and not self._may_be_cut(run, compiler, ()):
            self._versions().get(compiler)

    def __call__(self, run: Run, *args: Any) -> Any:
        inputs, all_sizes, scalars, hooks, packed = args
        sizes = self._sizes.distinct(all_sizes)
        if self._pattern is not self._sizes.pattern:
            self._pattern, self._whole = self._sizes.pattern, None
            self._executors.clear()
        return self._call(run, inputs, sizes, scalars, hooks, packed)

    def _call(self, run: Run, *args: Any) -> Any:
        inputs, sizes, scalars, hooks, packed = args
        pattern = self._pattern  # which a nested backward may replace
        compiler = self._compilers.choose(run.scope)
        frames = _frames(packed) if packed else ()
        buckets = self._prepare_reducers(run, inputs) if run.waiting else None
        if buckets is None and not self._may_be_cut(run, compiler, frames):
            return self._call_whole(run, compiler, False, *args)

        plan = self._plan(run, compiler, frames, hooks, buckets)
        if plan not in self._executors:
            if frames or self.has_reentrant_checkpoint:
                graph_break_log.debug(
                    "The backward at %s recomputes its checkpoints eagerly, between segments",
                    user_frame()[1],
                )
            self._executors[plan] = self._make_executor(plan)
        executor = self._executors[plan]
        if executor is None:
            may_split = isinstance(compiler, DefaultCompiler) and self._whole_may_split
            try:
                return self._call_whole(run, compiler, may_split, *args)
            except NotTraced as e:
                nodes = self._graph.nodes
                culprit = next((n for n in nodes if n.name == e.node_name), None)
                self._whole_may_split = self._blame(plan, e, culprit, nodes, hooks)
            return self._call(run, *args)

        values = self._graph.slots.take(inputs)
        done: set[Node] = set()
        while True:
            try:
                return executor(values, sizes, scalars, hooks, packed, run, compiler)
            except Stopped as e:
                segment = e.call.segment
                culprit = segment.node_named(e.cause.node_name)
                if not self._blame(plan, e.cause, culprit, segment.part.nodes, hooks):
                    e.call.give_up(e.taken)
                done |= e.done
            plan = self._plan(run, compiler, frames, hooks, buckets)
            executor = self._graph.executor(plan, pattern, done)

    def _prepare_reducers(self, run: Run, inputs: Any) -> tuple[int, ...]:
        leaves = [inputs[index] for index in self._leaves]
        # The graph has no accumulation for a leaf that is known to get no gradient, so
        # report those leaves to DDP now.
        accumulated = set(map(id, leaves))
        for key in [key for key in run.waiting if key not in accumulated]:
            ddp_steps.tell(run, key)
        if self.has_reentrant_checkpoint or run.outer is not None:
            return ()  # a bucket spans several nested backwards
        return reducers.bucket_ends(run.waiting, leaves)

    def _call_whole(
        self, run: Run, compiler: CompilerFn, may_split: bool, *args: Any
    ) -> Any:
        request = Request(args[0], None, args[1], may_split)
        return self._versions().call(compiler, run, request, *args)

    def _versions(self) -> CompiledVersions:
        if self._whole is None:
            self._whole = CompiledVersions(with_pattern(self._gm, self._pattern))
        return self._whole

    def _may_be_cut(self, run: Run, compiler: CompilerFn, frames: Any) -> bool:
        # Grad mode means create_graph=True. Such a backward is not split, because
        # autograd has to record it as a whole.
        return not torch.is_grad_enabled() and bool(
            self._has_checkpoints(run, frames)
            or run.scope.regional
            or isinstance(compiler, DefaultCompiler)
        )

    def _has_checkpoints(self, run: Run, frames: Any) -> bool:
        return bool(frames) or self.has_reentrant_checkpoint or run.outer is not None

    def _plan(
        self, run: Run, compiler: CompilerFn, frames: Any, hooks: Any, buckets: Any
    ) -> _Plan:
        has_checkpoints = self._has_checkpoints(run, frames)
        regional = run.scope.regional
        if regional is None and not _may_cut_unasked(compiler):
            regional = False
        if compiler != self._judged_by:
            self._judged_by, self._untraceable = compiler, set()
            self._whole_may_split = True
        known = _untraceable if has_checkpoints else self._untraceable
        steps = self._graph.find(known, frames, hooks) if known else frozenset()
        return _Plan(frames, has_checkpoints, regional, steps, buckets)

    def _make_executor(self, plan: _Plan) -> Executor | None:
        has_steps = plan.has_checkpoints or plan.steps or plan.buckets is not None
        if has_steps or self._graph.cuts(plan):
            return self._graph.executor(plan, self._pattern, set())
        return None

    def _blame(
        self,
        plan: _Plan,
        error: NotTraced,
        culprit: Node | None,
        nodes: Sequence[Node],
        hooks: Any,
    ) -> bool:
        """
        Records that `culprit` must run eagerly, as a step. If it is not known, does so
        for every hook and Python backward in `nodes`. Returns whether any of them is
        new.
        """
        # If a getitem or validate_outputs fails, the cause is what produced its input.
        if culprit is not None and not calls.is_bookkeeping(culprit):
            suspects = [culprit]
        else:
            suspects = list(filter(calls.is_python, nodes))
        known = _untraceable if plan.has_checkpoints else self._untraceable
        new = {_callee(node, hooks) for node in suspects} - known
        known |= new
        names = {calls.label(n, hooks) for n in suspects if _callee(n, hooks) in new}
        for name in sorted(names):
            graph_break_log.debug(
                "%s runs eagerly, between the segments of a backward. %s",
                name,
                error.reason,
            )
        return bool(new)

    @functools.cached_property
    def _graph(self) -> "_CuttableGraph":
        return _CuttableGraph(self._gm)


class _CuttableGraph:
    def __init__(self, captured: GraphModule) -> None:
        self._captured = captured
        self._working = program.working_copy(captured.graph)
        self._with_reducers = program.computations(self._working)
        self._tells = [n for n in self._with_reducers if _is_tell(n)]
        self.nodes = [n for n in self._with_reducers if not _is_tell(n)]
        self._forms = {node: calls.form_of(node) for node in self.nodes}
        self._by_callee: dict[Hashable, list[Node]] = {}
        for node in self.nodes:
            self._by_callee.setdefault(calls.callee(node), []).append(node)
        self._hooks_of: dict[Any, list[tuple[Node, int]]] = {}
        self._cuts_of: dict[Any, set[Node]] = {}

    @functools.cached_property
    def slots(self) -> Slots:
        return Slots(self._captured, self._working)

    def find(self, callees: set[Hashable], frames: Any, hooks: Any) -> frozenset[Node]:
        """Returns the nodes that call any of `callees`."""
        if frames not in self._hooks_of:
            saved = self._checkpoints(frames)
            nodes = [n for n in self._by_callee.get(call_hook, ()) if n not in saved]
            self._hooks_of[frames] = [(n, _index(n.args[0])) for n in nodes]
        found = [
            n
            for n, i in self._hooks_of[frames]
            if calls.hook_callee(hooks[i]) in callees
        ]
        return frozenset(found).union(*(self._by_callee.get(c, ()) for c in callees))

    def cuts(self, plan: _Plan) -> set[Node]:
        """
        Returns the nodes before which to split between repeated blocks. They do not
        depend on plan.steps, so a new step changes only the segment that contains it.
        """
        key = plan.frames, plan.has_checkpoints, plan.regional
        if key not in self._cuts_of:
            self._cuts_of[key] = set()
            for stretch in self._stretches(plan) if plan.regional is not False else ():
                always, alone = bool(plan.regional), not plan.has_checkpoints
                found = cuts.between_repeats(stretch, self._forms, always, alone)
                self._cuts_of[key].update(found)
        return self._cuts_of[key]

    def executor(self, plan: _Plan, pattern: Pattern, done: set[Node]) -> Executor:
        nodes = self.nodes if plan.buckets is None else self._with_reducers
        nodes = [node for node in nodes if node not in done]
        steps = plan.steps.union(filter(_is_always_a_step, nodes))
        checkpoints = self._checkpoints(plan.frames)
        ends = {self._tells[position] for position in plan.buckets or ()}
        places = self.cuts(plan) | self._cuts_after(ends, plan)
        parts = program.split(
            nodes, steps, checkpoints, places, ends or set(self._tells)
        )
        return Executor(
            self._captured,
            self.slots,
            parts,
            self._forms,
            pattern,
            plan.has_checkpoints,
        )

    def _cuts_after(self, ends: set[Node], plan: _Plan) -> set[Node]:
        """
        Returns the nodes before which to split so that DDP can reduce a finished
        bucket.

        A bucket ends at a different place in each repeat of a block. Splitting there
        would compile the block once per repeat, so such a bucket waits for the end of
        its block.
        """
        bounds = self.cuts(plan).union(*(s[:1] for s in self._stretches(plan)))
        numbers = itertools.accumulate(node in bounds for node in self._with_reducers)
        stretch = dict(zip(self._with_reducers, numbers))
        length = Counter(stretch.values())
        repeats = Counter(length.values())
        pairs = itertools.pairwise(self._with_reducers)
        return {b for a, b in pairs if a in ends and repeats[length[stretch[a]]] == 1}

    def _checkpoints(self, frames: Any) -> dict[Node, int]:
        unpacks = filter(calls.is_unpack, self.nodes if frames else ())
        numbers = {node: frames[_index(node.args[1])] for node in unpacks}
        return {node: frame for node, frame in numbers.items() if frame is not None}

    def _stretches(self, plan: _Plan) -> list[list[Node]]:
        """Groups the nodes into runs, each from one checkpoint to the next."""
        checkpoints = self._checkpoints(plan.frames)
        firsts = {frame: node for node, frame in reversed(checkpoints.items())}
        bounds = {*firsts.values(), *filter(_is_reentrant_checkpoint, self.nodes)}
        stretches: list[list[Node]] = [[]]
        for node in self.nodes:
            if node in bounds:
                stretches.append([])
            stretches[-1].append(node)
        return stretches


def _frames(packed: Sequence[Any]) -> tuple[int | None, ...]:
    numbers: dict[object, int] = {}
    frames = [
        numbers.setdefault(p.frame, len(numbers)) if type(p) is _Holder else None
        for p in packed
    ]
    return tuple(frames) if numbers else ()


def _may_cut_unasked(compiler: CompilerFn) -> bool:
    """
    Whether to split between repeated blocks when regional=None. CUDA graphs and the
    bucket fusion of python_reducer both need the whole graph.
    """
    if not isinstance(compiler, DefaultCompiler):
        return False
    kwargs, inductor = compiler.kwargs, torch._inductor
    options = kwargs.get("options") or inductor.list_mode_options(
        kwargs.get("mode") or "default"
    )
    return not (
        options.get("triton.cudagraphs", inductor.config.triton.cudagraphs)
        or kwargs["backend"] == "cudagraphs"
        or get_optimize_ddp_mode().startswith("python_reducer")
    )


def _is_reentrant_checkpoint(node: Node) -> bool:
    return node.meta.get("function") is CheckpointFunction


def _is_always_a_step(node: Node) -> bool:
    return node.meta.get("function") in (CheckpointFunction, _DDPSink)


def _is_tell(node: Node) -> bool:
    return node.target is ddp_steps.tell_reducers


def _index(read: Any) -> int:
    return read.args[1]


def _callee(node: Node, hooks: Any) -> Hashable:
    if node.target is call_hook:
        return calls.hook_callee(hooks[_index(node.args[0])])
    return calls.callee(node)
