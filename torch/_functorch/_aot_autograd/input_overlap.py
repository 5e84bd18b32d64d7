"""
Records how the inputs of a graph that mutates one share memory, and guards on that.

Note [Guarding on input overlap]
Functionalization takes the inputs of a graph to be disjoint. If a mutated input overlaps
another, all inputs on that storage are instead rebuilt from a synthetic base, at the
offsets that they had during tracing. So the graph is right only for a call in which

- no mutated input overlaps another, except on a storage that was merged in this way;
- each merged storage has the same inputs, at the same places in the same kind of base.

One function, overlapping_inputs, decides this for tracing and for the guard. The guard
is installed by a CompilerWrapper, so a hit in AOTAutogradCache installs it too.

A storage that borrows its memory, as from_numpy and from_dlpack give, can overlap another
storage. Fake tensors do not show that, so no graph is right for it. The guard fails, and
Dynamo runs the frame eagerly.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._guards import GuardSource, StorageOverlap, TracingContext

from .memory_overlap import find_overlapping, Footprint
from .schemas import AOTConfig, CompilerWrapper, ViewAndMutationMeta


# Where an input lies in its storage and base. None stands for a symbolic value, which
# the graph computes from its inputs.
Placement = tuple[object, ...]


class SharedStorage(NamedTuple):
    """A storage on which inputs overlap. Inputs are given by their index."""

    placements: dict[int, Placement]
    overlapping: list[int] | None  # None if it depends on a size that has no hint


def overlapping_inputs(
    inputs: Sequence[Any], indices: Iterable[int]
) -> list[int] | None:
    """Those of `indices`, which share a storage, that overlap another. None if unknown."""
    footprints = {}
    for i in indices:
        if not _is_strided(t := inputs[i]):
            return None
        size, stride = (tuple(map(_hint, ints)) for ints in (t.size(), t.stride()))
        offset = _hint(t.storage_offset())
        if None in (*size, *stride, offset):
            return None
        footprints[i] = Footprint.of(size, stride, offset, t.element_size())
    return sorted(find_overlapping(footprints))


def shared_storages(
    inputs: Sequence[Any], mutated: Collection[int] | None = None
) -> list[SharedStorage]:
    """The storages on which one of `mutated`, or else any input, overlaps another."""
    by_storage = collections.defaultdict(list)
    for i, t in enumerate(inputs):
        if _is_strided(t):
            by_storage[t.untyped_storage()].append(i)
    shared = []
    for indices in by_storage.values():
        written = {i for i in indices if mutated is None or i in mutated}
        if len(indices) > 1 and written:
            found = overlapping_inputs(inputs, indices)
            if found is None or written.intersection(found):
                placements = {i: _placement(inputs[i]) for i in indices}
                shared.append(SharedStorage(placements, found))
    return shared


def _is_strided(t: object) -> bool:
    return isinstance(t, Tensor) and t.layout == torch.strided and not t.is_nested


def _hint(value: int | torch.SymInt) -> Any:
    return value.node.hint if isinstance(value, torch.SymInt) else value


def _static(*values: int | torch.SymInt) -> list[int | None]:
    return [v if isinstance(v, int) else v.node.maybe_as_int() for v in values]


def _placement(t: Tensor) -> Placement:
    if (base := t._base) is None:
        return tuple(_static(t.storage_offset()))
    ints = t.storage_offset(), base.storage_offset(), *base.size(), *base.stride()
    return base.dtype, base.requires_grad, *_static(*ints)


class OverlapCheck:
    """Whether tensors, of which the first few are mutated, share memory as `inputs` do."""

    def __init__(self, inputs: Sequence[Tensor], num_mutated: int) -> None:
        self.num_mutated = num_mutated
        self.shared = shared_storages(inputs, range(num_mutated))
        # TENSOR_MATCH fixes the sizes and strides of the other inputs.
        self.dynamic = [
            i for i, t in enumerate(inputs) if None in _static(*t.size(), *t.stride())
        ]
        self.last_disjoint: object = None

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        # An optimizer passes thousands of tensors, so these loops are left to builtins.
        storages = list(map(Tensor.untyped_storage, tensors))
        if _any_borrowed(storages) and self.overlaps_across_storages(tensors):
            return False
        if self.shared:
            return self._is_shared_alike(tensors, storages)
        count = self.num_mutated
        written = set(storages[:count])
        if len(written) == count and written.isdisjoint(storages[count:]):
            return True
        # Slices of a flat buffer are usually where they were in the last call.
        layout = (
            list(map({}.setdefault, storages, itertools.count())),
            list(map(Tensor.storage_offset, tensors)),
            [(tensors[i].size(), tensors[i].stride()) for i in self.dynamic],
        )
        if layout != self.last_disjoint:
            if shared_storages(tensors, range(count)):
                return False
            self.last_disjoint = layout
        return True

    def overlaps_across_storages(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a mutated tensor has a byte in common with one on another storage."""
        if not _any_borrowed(map(Tensor.untyped_storage, tensors)):
            return False
        for group in _on_overlapping_storages(tensors):
            for i, j in itertools.combinations(sorted(group), 2):
                if i < self.num_mutated and _overlap_apart(tensors[i], tensors[j]):
                    return True
        return False

    def _is_shared_alike(self, tensors: Sequence[Tensor], storages: list[Any]) -> bool:
        for placements, overlapping in self.shared:
            storage = storages[min(placements)]
            if [i for i, s in enumerate(storages) if s is storage] != list(placements):
                return False
            if not all(_fits(_placement(tensors[i]), p) for i, p in placements.items()):
                return False
            if overlapping not in (None, overlapping_inputs(tensors, placements)):
                return False
        merged = [s.placements.keys() for s in self.shared]
        found = shared_storages(tensors, range(self.num_mutated))
        return all(s.placements.keys() in merged for s in found)


def _any_borrowed(storages: Iterable[UntypedStorage]) -> bool:
    # A storage that can be resized has allocated its memory itself.
    return not all(map(UntypedStorage.resizable, storages))


def _on_overlapping_storages(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """For each run of storages whose addresses overlap, the tensors that are on it."""
    by_storage = collections.defaultdict(list)
    for i, t in enumerate(tensors):
        if t.data_ptr():  # A wrapper subclass has no memory of its own.
            by_storage[t.untyped_storage()].append(i)
    runs: list[list[UntypedStorage]] = []
    end = 0
    for storage in sorted(by_storage, key=UntypedStorage.data_ptr):
        start = storage.data_ptr()
        if start >= end:
            runs.append([])
        runs[-1].append(storage)
        end = max(end, start + storage.nbytes())
    return ([i for s in run for i in by_storage[s]] for run in runs if len(run) > 1)


def _overlap_apart(a: Tensor, b: Tensor) -> bool:
    if a.untyped_storage() is b.untyped_storage() or a.device != b.device:
        return False
    footprints = (
        Footprint.of(t.size(), t.stride(), 0, t.element_size()).moved(t.data_ptr())
        for t in (a, b)
    )
    return bool(find_overlapping(dict(enumerate(footprints))))


def _fits(actual: Placement, traced: Placement) -> bool:
    return len(actual) == len(traced) and all(
        b is None or a == b for a, b in zip(actual, traced)
    )


# Dynamo makes these inputs itself, and a guard cannot reach them from the frame.
_NOT_IN_FRAME = (
    GuardSource.CONSTANT,
    GuardSource.RANDOM_VALUE,
    GuardSource.SYNTHETIC_LOCAL,
    GuardSource.TEMP_LOCAL,
)


@dataclass
class InputOverlapGuardWrapper(CompilerWrapper):
    """See Note [Guarding on input overlap]"""

    indices: Sequence[int] = ()  # of the inputs that `check` takes
    check: OverlapCheck | None = None

    def pre_compile(
        self,
        flat_fn: Any,
        flat_args: list[Any],
        flat_args_descs: list[Any],
        aot_config: AOTConfig,
        *,
        fw_metadata: ViewAndMutationMeta,
    ) -> tuple[Any, list[Any], list[Any], ViewAndMutationMeta]:
        mutated, others = [], []
        for i, source in enumerate(aot_config.aot_autograd_arg_pos_to_source or ()):
            in_frame = source is not None and source.guard_source not in _NOT_IN_FRAME
            if in_frame and _is_strided(flat_args[i]):
                is_mutated = fw_metadata.input_info[i].mutates_data
                (mutated if is_mutated else others).append(i)
        self.indices = mutated + others
        if mutated and len(self.indices) > 1:
            inputs = [flat_args[i] for i in self.indices]
            self.check = OverlapCheck(inputs, len(mutated))
        return flat_fn, flat_args, flat_args_descs, fw_metadata

    def post_compile(
        self,
        compiled_fn: Callable[..., Any],
        aot_config: AOTConfig,
        *,
        runtime_metadata: ViewAndMutationMeta,
    ) -> Callable[..., Any]:
        context = TracingContext.try_get()
        sources = aot_config.aot_autograd_arg_pos_to_source
        if self.check is not None and context is not None and sources:
            overlapping = [i for s in self.check.shared for i in s.overlapping or ()]
            guard = StorageOverlap(
                [sources[i] for i in self.indices],
                overlapping,
                self.check,
                self.check.overlaps_across_storages,
            )
            context.guards_context.aotautograd_guards.append(guard)
        return compiled_fn
