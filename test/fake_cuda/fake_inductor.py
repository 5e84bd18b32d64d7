"""
Inductor for the fake GPU. Triton and ptxas compile each kernel, and none is launched.

The generated wrapper does run, with its assertions. So each ATen kernel is called with
the strides and devices that it would get on a GPU.
"""

from typing import NamedTuple
from unittest import mock

from fake_gpu import MODE

import torch
import torch.utils._pytree as pytree
from torch._dynamo.utils import counters
from torch._inductor import compile_fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.test_case import TestCase
from torch.utils._python_dispatch import TorchDispatchMode


# Each of these would launch a kernel, or keep one that cannot be launched.
_CONFIG = {
    "compile_threads": 1,
    "dynamic_scale_rblock": False,
    "fx_graph_cache": False,
    "joint_graph_constant_folding": False,
    "shape_padding": False,
    "use_static_cuda_launcher": False,
}


def _empty(size, stride, dtype):
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda:0")


def _reinterpret(x, size, stride, offset=0):
    return x.as_strided(size, stride, x.storage_offset() + offset)


def _faked(x):
    """The only real tensors are the numbers that autograd has saved, on the CPU."""
    if type(x) is not torch.Tensor:
        return x
    value = x.item()
    with MODE:
        return torch.tensor(value, dtype=x.dtype)


# What a wrapper calls to reach the GPU's memory.
_MEMORY = {
    "assert_alignment": lambda *args: None,
    "copy_if_misaligned": lambda x: x,
    "empty_strided_cuda": _empty,
    "get_raw_stream": lambda index: 0,
    "reinterpret_tensor": _reinterpret,
}


class Operand(NamedTuple):
    device: str
    dtype: torch.dtype
    strides: list


class Kernels(TorchDispatchMode):
    """Records the tensors of the last call of each op."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.__name__.partition(".")[0]] = [
            Operand(
                str(t.device),
                t.dtype,
                [s for n, s in zip(t.shape, t.stride()) if n > 1],
            )
            for t in filter(torch.is_tensor, pytree.tree_leaves(args))
            if op.namespace == "aten"
        ]
        return op(*args, **(kwargs or {}))


class FakeCudaTestCase(TestCase):
    """Makes the fake Inductor the default compiler, and collects what it does."""

    current = None

    def setUp(self):
        super().setUp()
        FakeCudaTestCase.current = self
        # The source of each graph's wrapper, and how many of them are CUDA graphs.
        self.graphs, self.recorded = [], 0
        # The source of the Triton kernel for each launch, and the ATen kernels.
        self.launches, self.kernels = [], Kernels()

        def build(kernel, *args, **kwargs):
            result = kernel._precompile_config(kernel.configs[0])
            self.assertTrue(result.kernel.asm["cubin"])

        def launch(kernel, *args, **kwargs):
            for x in filter(torch.is_tensor, args):
                self.assertEqual(x.device.type, "cuda")
            self.launches.append(kernel.fn.src)

        def record(model, *args, **kwargs):
            self.recorded += 1
            return model

        override = {"backend": "fake_inductor"}
        for patch in (
            torch._dynamo.config.patch(compiled_autograd_kwargs_override=override),
            torch._functorch.config.patch(enable_autograd_cache=False),
            torch._inductor.config.patch(_CONFIG),
            mock.patch.object(CachingAutotuner, "precompile", build),
            mock.patch.object(CachingAutotuner, "run", launch),
            mock.patch.object(compile_fx, "cudagraphify", record),
        ):
            self.enterContext(patch)

    def compile_graph(self, gm, inputs, **options):
        compiled = compile_fx.compile_fx_inner(gm, inputs, **options)
        module = next(m for m in PyCodeCache.modules if m.key == compiled.cache_key)
        vars(module).update(_MEMORY)
        self.graphs.append(compiled.source_code)
        call = compiled.current_callable

        def run(args):
            args[:] = map(_faked, args)
            with MODE, self.kernels:
                return call(args)

        compiled.current_callable = run
        return compiled

    def assertCompiled(self, captures, graphs):
        """The backwards were compiled, with no C++ kernel for a stray CPU tensor."""
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)
        self.assertEqual(counters["graph_break"], {})
        actual = counters["compiled_autograd"]["captures"], len(self.graphs)
        self.assertEqual(actual, (captures, graphs))
        self.assertNotIn("cpp_pybinding", "".join(self.graphs))


@torch._dynamo.register_backend
def fake_inductor(gm, inputs):
    inner = FakeCudaTestCase.current.compile_graph
    return compile_fx.compile_fx(gm, inputs, inner_compile=inner)
