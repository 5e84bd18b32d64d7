"""What the C++ engine calls for each backward that has a captured graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import compile_context, CompileContext
from torch.autograd.variable import _compiled_final_callbacks
from torch.fx import GraphModule

from ...external_utils import call_hook
from ..engine import budget, cuda_graphs, ddp, devices, task
from ..engine.acting_hooks import Watch
from ..engine.fallback import NotCompiled
from ..engine.run import Run, take_over
from ..graph import nodes
from ..graph.dtypes import ByDtypes
from ..graph.nodes import Role
from ..graph.shared_leaves import BySharedLeaves
from ..graph.sizes import DynamicSizes
from ..plan.planner import is_reentrant_checkpoint
from ..reasons import Kind, Reason
from .programs import Programs


class CapturedBackward:
    def __init__(
        self,
        gm: GraphModule,
        sizes: DynamicSizes,
        nan_checker: Any,
        inputs_to_move: Sequence[int],
        capture: budget.Capture | None,
    ) -> None:
        """`inputs_to_move` are the indices of the CPU scalars that belong on the GPU."""
        self._nan_checker = nan_checker
        self._gm, self._capture = gm, capture
        self._device: torch.device | None = None
        self._compile_context = CompileContext.get()
        make = functools.partial(Programs, sizes=sizes, inputs_to_move=inputs_to_move)
        self._programs = ByDtypes(gm, lambda g: BySharedLeaves(g, make))

        graph = gm.graph.nodes
        self._python_calls = list(filter(nodes.is_python, graph))
        self._has_aot_backward = any("origin" in node.meta for node in graph)
        roles = {node.meta.get("role"): node for node in graph}
        # C++ hooks are valid only during the engine's call.
        self._may_defer = Role.CPP_HOOK not in roles and any(
            map(is_reentrant_checkpoint, graph)
        )
        # See Note [A graph task for a compiled backward]
        self._needs_task = Role.OPAQUE_FORMULA in roles
        self._may_have_task = not any(
            "function" in node.meta
            or (node.target is call_hook and not nodes.is_unpack(node))
            for node in self._python_calls
        )
        if self._needs_task and not self._may_have_task:
            name = roles[Role.OPAQUE_FORMULA].meta["name"]
            raise NotCompiled(Reason(Kind.CPP_BESIDE_PYTHON, name))

    def prepare(self, run: Run, inputs: Sequence[torch.Tensor]) -> None:
        """Called at the end of the capture, with its fake inputs."""
        if cuda_graphs.has_recorded_forward(run) and (
            cuda_graphs.reads_seed_on_host(self._gm.graph)
            or any("reason" in node.meta for node in self._gm.graph.nodes)
        ):
            # These have to be recorded as AOTAutograd does it, with nothing in between.
            raise NotCompiled(Reason(Kind.CUDA_GRAPHS))
        self._device = devices.needed_by(self._gm, inputs, run.policy)
        programs = self._programs.get(inputs, run.arguments.inputs).get(inputs, False)
        run.commit()  # an error from compiler_fn must not cause a fallback
        programs.compile_if_whole(run)

    def __call__(self, *args: Any) -> Any:
        """`args` are the graph's five arguments."""
        run = take_over()
        *_, hooks, packed = args
        run.receive_graph(hooks, packed)
        if self._capture is not None:
            budget.repay(self._capture, run)
        waiting = ddp.waiting_in(run, self._may_have_task)
        if self._may_defer and task.can_defer(run):
            task.defer(run, self._run_with_callbacks, run, waiting, *args)
            return []
        if self._may_have_task and (self._needs_task or waiting is not None):
            return task.call_in_task(run, self._run, run, waiting, *args)
        return self._run_with_callbacks(run, waiting, *args)

    def _run_with_callbacks(self, *args: Any) -> Any:
        task_id = torch._C._current_graph_task_id()
        try:
            callbacks = _compiled_final_callbacks[task_id] = []
            result = self._run(*args)
            for callback in callbacks:  # a callback may queue more
                callback()
            return result
        finally:
            _compiled_final_callbacks.pop(task_id, None)

    def _run(self, run: Run, waiting: ddp.Waiting | None, *args: Any) -> Any:
        inputs, _, _, hooks, _ = args
        if self._nan_checker:
            self._nan_checker.prep_with_inputs(inputs)

        by_leaves = self._programs.get(inputs, run.arguments.inputs)
        programs = by_leaves.get(inputs, run.policy.regional is not False)
        call: Any = run.call_graph
        if self._python_calls:
            call = Watch(run, self._python_calls, hooks).call_graph
        with compile_context(self._compile_context), devices.made_current(self._device):
            result = cuda_graphs.call(
                run, self._has_aot_backward, call, programs, run, waiting, *args
            )

        if self._has_aot_backward and not run.arguments.keep_graph:
            for ctx in hooks:  # as CompiledFunction.backward would have
                if nodes.is_aot(ctx) and ctx._call is not None:
                    ctx._call.release()
        if waiting is not None:
            waiting.check_done()
        if self._nan_checker:
            self._nan_checker.check(result)
        return result
