"""Runs Dynamo's graph again. See Note [Higher derivatives of a compiled graph]."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._decomp import get_decompositions
from torch._dynamo.utils import GmWrapper
from torch._higher_order_ops.effects import has_effects
from torch._higher_order_ops.register_hook import register_hook_op
from torch._higher_order_ops.wrap import TagActivationCheckpoint
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import attention
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import _disable_current_modes, TorchDispatchMode

from ..schemas import OutputType, ViewAndMutationMeta
from .refusal import Unsupported


aten, higher_order = torch.ops.aten, torch.ops.higher_order

RandomStates = dict[torch.device, Tensor]


def random_states(devices: Iterable[torch.device]) -> RandomStates | None:
    states = {torch.device("cpu"): torch.get_rng_state()}
    for device in devices:
        module: Any = getattr(torch, device.type, None)
        if not hasattr(module, "get_rng_state"):
            return None
        if device.type == "cuda" and (
            not module.is_initialized() or module.is_current_stream_capturing()
        ):
            return None
        states[device] = module.get_rng_state(device)
    return states


@contextlib.contextmanager
def drawing_from(states: RandomStates) -> Generator[None]:
    def restore(states: RandomStates) -> None:
        for device, state in states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    prior: Any = random_states(device for device in states if device.type != "cpu")
    try:
        restore(states)
        yield
    finally:
        restore(prior)


class _WithoutEffects(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not has_effects(func):
            return func(*args, **(kwargs or {}))
        is_op = isinstance(func, torch._ops.OpOverload)
        if func._schema.returns if is_op else func is not higher_order.print:
            raise Unsupported(
                f"{func} has an effect and a result, so it cannot run again"
            )
        return None


class _Interpreter(Interpreter):
    def run_node(self, node: Node) -> Any:  # type: ignore[override]
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        body: Any = args[0] if args else None
        # See Note [Backward functions that depend on grad mode]
        if original_call := node.meta.get("original_call"):
            return original_call(*args[2:])
        # These two only tell the compiler how to compile their body.
        if node.target is higher_order.invoke_subgraph:
            return _Interpreter(body).run(*args[2:])
        if node.target is higher_order.tag_activation_checkpoint:
            _, kwargs = TagActivationCheckpoint.divide_kwargs(kwargs)
            return _Interpreter(body).run(*args[1:], *kwargs.values())
        if node.target == "item" and not isinstance(body, Tensor):
            return body
        return super().run_node(node)


class _Traced(BaseException):
    """Leaves AOTAutograd with the joint graph."""


class Replay:
    def __init__(
        self, mod: Any, metadata: ViewAndMutationMeta, args: Sequence[Any]
    ) -> None:
        """`args` are fake. They begin with the parameters and buffers of `mod`."""
        self._mod, self.metadata = mod, metadata
        self._gm = mod.gm if isinstance(mod, GmWrapper) else mod
        named = mod.named_parameters, mod.named_buffers
        self._names = [
            name for each in named for name, _ in each(remove_duplicate=False)
        ]
        self.is_merged = len(args) != len(metadata.input_info)
        infos = () if self.is_merged else metadata.input_info
        self.mutated = {i for i, info in enumerate(infos) if info.mutates_data}

        graphs = [m.graph for m in mod.modules() if isinstance(m, GraphModule)]
        nodes = [node for graph in graphs for node in graph.nodes]
        values = pytree.tree_leaves([node.meta.get("example_value") for node in nodes])
        devices = {value.device for value in values if isinstance(value, Tensor)}
        self.devices = [d for d in devices if d.type not in ("cpu", "meta")]
        # Whether one call tells nothing about the ops of the next.
        self._branches = any(
            node.target
            in (higher_order.cond, higher_order.switch, higher_order.while_loop)
            for node in nodes
        )
        self.has_hooks = any(node.target is register_hook_op for node in nodes)
        # The tensors that Dynamo makes for each call, and which of them stand for a float.
        self.temporaries, self.floats = [], []
        placeholders = graphs[0].find_nodes(op="placeholder") if graphs else []
        for i, node in enumerate(reversed(placeholders), 1):
            if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
                self.temporaries.append(len(args) - i)
                if all(user.target == "item" for user in node.users):
                    self.floats.append(len(args) - i)

        # The graph's ops were chosen, or will be, under these settings.
        kinds = {"cpu", *(device.type for device in self.devices)}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in filter(torch.amp.is_autocast_available, kinds)
        ]
        self._attention = attention._cur_sdpa_kernel_backends()
        self._dtype = torch.get_default_dtype()
        self._needed: set[int] | None = None

    def may_draw(self, states: RandomStates) -> bool:
        """Called after the graph has run, with the states from before."""
        now: Any = random_states(self.devices)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            is_same = all(map(torch.equal, states.values(), now.values()))
        return self._branches or not is_same

    def __call__(self, inputs: Sequence[Any]) -> tuple[list[Any], dict[int, Tensor]]:
        """Returns what CompiledFunction.forward did, and the copies that it mutated."""
        copies = {i: inputs[i].clone() for i in self.mutated}
        args = [copies.get(i, value) for i, value in enumerate(inputs)]
        state = dict(zip(self._names, args))
        del args[: len(state)]
        if isinstance(self._mod, GmWrapper):
            args = self._mod.unflatten_fn(args)
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(attention.sdpa_kernel(self._attention))
            stack.enter_context(_reparametrize_module(self._mod, state))
            for settings in self._autocast:
                stack.enter_context(torch.autocast(*settings, cache_enabled=False))
            if self.metadata.tokens:
                stack.enter_context(_WithoutEffects())
            outputs = _Interpreter(self._gm).run(*args)
        bases = [
            output._base
            for output, info in zip(outputs, self.metadata.output_info)
            if info.output_type is OutputType.alias_of_intermediate_save_as_output
        ]
        mutated = [copies[i] for i in self.metadata.mutated_inp_runtime_indices]
        return [*mutated, *outputs, *bases], copies

    @functools.cached_property
    def differentiable(self) -> list[int]:
        """The results of CompiledFunction.forward that take a gradient."""
        metadata = self.metadata
        aliases = set(metadata.aliased_out_indices)
        inputs = [metadata.input_info[i] for i in metadata.mutated_inp_runtime_indices]
        flags = [info.requires_grad for info in inputs]
        for i, info in enumerate(metadata.output_info):
            flags.append(info.requires_grad and i not in aliases)
        flags += [True] * metadata.num_intermediate_bases
        return [i for i, flag in enumerate(flags) if flag]

    def needed(self, inputs: Sequence[Any]) -> set[int]:
        """Returns the inputs whose values a gradient may depend on."""
        if self._needed is None:
            self._needed = self._find_needed(inputs)
        return self._needed

    def _find_needed(self, inputs: Sequence[Any]) -> set[int]:
        # In training, these take the running statistics only to update them.
        norms = [
            aten.native_batch_norm,
            aten.native_batch_norm_backward,
            aten._native_batch_norm_legit_functional,
            aten._batch_norm_with_update_functional,
            aten.cudnn_batch_norm,
            aten.cudnn_batch_norm_backward,
        ]
        graph = self.joint_graph(inputs, get_decompositions(norms))
        places = self._tensor_places(inputs)
        nodes = graph.find_nodes(op="placeholder")
        nodes = [node for node in nodes if not node.meta["desc"].is_tangent()]
        if len(nodes) != len(places):  # a subclass has several
            return set(places)
        return {i for i, node in zip(places, nodes) if node.users}

    def _tensor_places(self, inputs: Sequence[Any]) -> list[int]:
        places = (i for i, value in enumerate(inputs) if isinstance(value, Tensor))
        return [i for i in places if i not in self.floats]

    def joint_graph(self, inputs: Sequence[Any], decompositions: Any) -> Graph:
        """Traces the differentiable results and their gradients."""
        from torch._functorch.aot_autograd import aot_function  # it imports this module

        places = self._tensor_places(inputs)
        numbers = {i: inputs[i].item() for i in self.floats}

        def forward(*tensors: Tensor) -> list[Tensor]:
            given = numbers | dict(zip(places, tensors))
            results, _ = self([given.get(i, value) for i, value in enumerate(inputs)])
            return [results[i] for i in self.differentiable]

        def leave(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
            raise _Traced(gm.graph)

        # The ShapeEnv is for sizes that depend on data.
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        traced = aot_function(forward, leave, None, leave, decompositions)
        try:
            with torch.enable_grad():
                traced(*(mode.from_tensor(inputs[i]) for i in places))
        except _Traced as e:
            (graph,) = e.args
            graph.eliminate_dead_code()
            return graph
        raise AssertionError("aot_function did not call its compiler")
