"""Records each call of a compiled graph. See Note [Higher derivatives of a compiled graph]."""

import contextlib
import inspect
import operator
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import linearity
from .refusal import Unsupported
from .replay import random_states, Replay


_version = operator.attrgetter("_version")


class _State(threading.local):
    # The call whose CompiledFunction is about to run.
    pending: "Call | None" = None
    # Whether that is itself a backward, which was asked to be differentiable.
    is_backward = False


_state = _State()


class Source:
    """What all calls of one compiled graph have in common."""

    def __init__(
        self, replay: Replay, run: Callable[..., Any], backend: Any, args: Sequence[Any]
    ) -> None:
        self.replay, self.run, self.backend = replay, run, backend
        self.is_tensor = [isinstance(arg, Tensor) for arg in args]
        self.tensor_places = [i for i, flag in enumerate(self.is_tensor) if flag]
        self.has_only_tensors = all(self.is_tensor)
        # Whether it draws random numbers. None until the first call has shown that.
        self.is_random: bool | None = None
        self.derivatives: dict[Any, Any] = {}
        self._why_not_linear: str | None = None

    def why_not_linear(self, inputs: Sequence[Any]) -> str:
        if self._why_not_linear is None:
            self._why_not_linear = linearity.why_not_linear(self.replay, inputs)
        return self._why_not_linear


class Call:
    __slots__ = "source", "is_backward", "held", "refs", "versions", "random_states"

    def __init__(self, source: Source, args: Sequence[Any]) -> None:
        self.source, self.is_backward = source, _state.is_backward
        replay, tensors = source.replay, args
        # By position, the inputs that it keeps alive.
        self.held = {i: args[i] for i in replay.temporaries}
        if not source.has_only_tensors:
            tensors = [arg for arg in args if isinstance(arg, Tensor)]
            self.held.update(
                (i, a) for i, a in enumerate(args) if not source.is_tensor[i]
            )
        if self.is_backward or torch.compiler.config.double_backward:
            places = source.tensor_places
            tensors = [
                args[i].clone() if i in replay.mutated else args[i] for i in places
            ]
            self.held.update(zip(places, tensors))
        self.refs: list[Any] | None = list(map(weakref.ref, tensors))
        try:
            self.versions = list(map(_version, tensors))
        except RuntimeError:  # an inference tensor has none
            self.versions = [None if t.is_inference() else t._version for t in tensors]
        is_random = source.is_random is not False
        self.random_states: Any = random_states(replay.devices) if is_random else None

    def release(self) -> None:
        """Called by a backward that does not keep the graph."""
        self.held, self.refs = {}, None

    def lacks(self, grads: Sequence[Any]) -> bool:
        """Whether the backward graph cannot run on `grads`. See attach()."""
        places = self.source.replay.differentiable if self.is_backward else ()
        return any(grads[i] is None for i in places)

    def inputs(self) -> tuple[list[Any], set[int]]:
        """Returns the inputs, with None for a dead one, and which are overwritten."""
        if self.refs is None:
            raise Unsupported("an earlier backward has freed its graph")
        inputs, overwritten = [], set()
        tensors = zip((ref() for ref in self.refs), self.versions)
        for i, is_tensor in enumerate(self.source.is_tensor):
            value, version = next(tensors) if is_tensor else (self.held[i], None)
            # A running statistic may be written without a new version.
            is_mutated = i in self.source.replay.mutated and i not in self.held
            if value is not None and version is not None:
                is_mutated |= value._version != version
            if is_mutated:
                overwritten.add(i)
            inputs.append(value)
        return inputs, overwritten


def recorded(
    run: Callable[[list[Any]], Any], mod: torch.nn.Module, args: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    """`run` is what AOTAutograd has made of `mod`. Returns it, with its calls recorded."""
    from torch._dynamo.symbolic_convert import tls as dynamo_tls  # an import cycle

    function: Any = getattr(inspect.unwrap(run), "__self__", None)
    tx = getattr(dynamo_tls, "current_tx", None)
    if tx is None or not hasattr(function, "_aot_id"):  # no backward, or no Dynamo
        return run
    source = Source(
        Replay(mod, function.metadata, args), run, tx.output.compiler_fn, args
    )

    def run_and_record(args: list[Any]) -> Any:
        call = _state.pending = Call(source, args)
        try:
            results = run(args)
        finally:
            _state.pending = None
        if source.is_random is None and call.random_states is not None:
            source.is_random = source.replay.may_draw(call.random_states)
        return results

    return run_and_record


def attach(ctx: Any) -> None:
    """Called by CompiledFunction.forward."""
    call = ctx._call = _state.pending
    if call is not None:
        _state.pending = None
        if call.is_backward and ctx._forward_cls.maybe_subclass_metadata is None:
            # Eager would not run the nodes behind a result that gets no gradient.
            ctx.set_materialize_grads(False)


@contextlib.contextmanager
def as_backward() -> Generator[None]:
    """Compiled graphs that are called in this context compute a differentiable gradient."""
    prior, _state.is_backward = _state.is_backward, True
    try:
        yield
    finally:
        _state.is_backward = prior
