"""
Keeps a compiled backward in step with CUDA Graph Trees.

Note [CUDA graphs and a compiled backward]
A forward that runs in a CUDA graph leaves its saved tensors in the graph's pool. The tree
manager holds them until it sees AOTAutograd's backward run, and the next compiled function
after that may overwrite them. A compiled backward is to the manager just such a function.

So the default compiler leaves that backward to the eager engine, which runs the CUDA
graph that AOTAutograd has for it. If the user insists on compiling it, the manager is told
to hold its tensors until the whole backward has finished.

The outputs of a backward that runs in a CUDA graph are overwritten by its next replay. A
gradient has to outlive that if it is accumulated, so it is copied out of the pool.
"""

from collections.abc import Callable
from typing import Any, TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import get_plain_tensors
from torch.fx import Graph

from ..graph.nodes import is_aot, is_leaf, label


if TYPE_CHECKING:
    from .run import Run


def managers() -> list[Any]:
    # This is where cudagraph_trees keeps them for autograd's threads, once it is imported.
    if not torch._C._is_key_in_tls("tree_manager_containers"):
        return []
    containers = torch._C._get_obj_in_tls("tree_manager_containers").values()
    return [c.tree_manager for c in containers if c.tree_manager is not None]


def has_recorded_forward(run: "Run") -> bool:
    return any(m.running_forwards_with_pending_backwards for m in managers()) and any(
        map(is_aot, run.nodes)
    )


def reads_seed_on_host(graph: Graph) -> bool:
    """
    The backward of efficient attention with dropout expects its seed on the host, or on
    the device if it is being recorded. So it must be recorded only if its forward was.
    """
    return any(
        "efficientattention" in label(node).lower().replace("_", "")
        and any(type(arg) is float and arg > 0 for arg in node.args)
        for node in graph.nodes
    )


def call(run: "Run", has_aot_backward: bool, fn: Callable[..., Any], *args: Any) -> Any:
    """Calls fn, which runs a captured graph and returns the gradients asked for."""
    trained = [m for m in managers() if m.mode and m.mode.name != "INFERENCE"]
    held = trained if has_aot_backward else []
    try:
        for manager in held:
            manager.running_forwards_with_pending_backwards = True
        grads = fn(*args)
    finally:
        for manager in held:
            manager.set_to_running_backward()
    return _out_of_pools(run, grads) if run.policy.screens else grads


def _out_of_pools(run: "Run", grads: Any) -> Any:
    paths = [m.current_node for m in managers() if m.current_node is not None]
    pooled = {ref.data_ptr() for path in paths for ref in path.path_live_weakrefs()}
    if not pooled:
        return grads

    def moved(grad: Any) -> Any:
        parts = () if grad is None else get_plain_tensors(grad, out=[])
        is_pooled = any(
            torch._C._has_storage(t) and t.untyped_storage().data_ptr() in pooled
            for t in parts
            if isinstance(t, torch.Tensor)
        )
        return grad.clone() if is_pooled else grad

    for node in run.nodes if run.arguments.accumulate_grad else ():
        if is_leaf(node):
            node.variable.grad = moved(node.variable.grad)
    return list(map(moved, grads))
