# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import CompiledAutogradTestCase
from kernel_strides_utils import BackwardKernels

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
)
from torch.testing._internal.common_utils import parametrize


aten = torch.ops.aten

FORWARDS = {
    "attention": lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 3)] * 3),
    "convolution": lambda x: F.conv2d(x.contiguous(), x[:, :, :3, :3].contiguous()),
    "padding": lambda x: F.pad(x, (1, 1, 1, 1), "replicate"),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
}


def recording(kernels):
    def backend(gm, inputs):
        compiled = compile_fx(gm, inputs)

        def run(*args):
            with kernels:
                return compiled(*args)

        return run

    return torch.compile(backend=backend)


class TestKernels(CompiledAutogradTestCase):
    def grad(self, device, forward, context):
        torch.manual_seed(0)
        x = torch.randn(2, 8, 8, 96, device=device).permute(0, 3, 1, 2).requires_grad_()
        loss = forward(x).sin().sum()
        with context:
            return torch.autograd.grad(loss, x)

    @parametrize("name", FORWARDS)
    def test_strides_are_eagers(self, device, name):
        eager, compiled = BackwardKernels(), BackwardKernels()
        expected = self.grad(device, FORWARDS[name], eager)
        context = torch.compiler.compiled_autograd(recording(compiled))
        actual = self.grad(device, FORWARDS[name], context)
        self.assertEqual(actual, expected, atol=1e-3, rtol=1e-3)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)
        self.assertTrue(compiled.strides)
        for op, strides in compiled.strides.items():
            self.assertEqual(strides, eager.strides[op], op)

    def test_pin_compiled_forward_keeps_its_constraints(self, device):
        def forward(x):
            return F.adaptive_avg_pool3d(x, 3)

        own, inlined = BackwardKernels(), BackwardKernels()
        self.grad(device, torch.compile(forward), torch.enable_grad())
        self.grad(device, torch.compile(forward), own)
        context = torch.compiler.compiled_autograd(recording(inlined))
        self.grad(device, torch.compile(forward), context)
        self.assertTrue(inlined.strides)
        self.assertEqual(inlined.strides, own.strides)

    @onlyCPU
    @parametrize("fullgraph", [False, True])
    def test_kernel_without_meta_runs_once(self, device, fullgraph):
        calls = []

        def backward(x, grid, grad):
            calls.append(x.stride())
            return grad * x, torch.ones_like(grid)

        def job(context):
            calls.clear()
            x = torch.randn(2, 3, 3, 2).permute(0, 3, 1, 2).requires_grad_()
            loss = aten.cudnn_grid_sampler(x.cos(), torch.zeros(2, 3, 3, 2)).sin().sum()
            with context:
                loss.backward()
            return x.grad, calls.copy()

        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("cudnn_grid_sampler", lambda x, grid: x * 2, "CPU")
            library.impl("cudnn_grid_sampler_backward", backward, "CPU")
            self.assertSameAsEager(job, fullgraph=fullgraph)
        self.assertEqual(counters["stats"]["unique_graphs"], 2)

    @onlyCPU
    def test_kernel_that_needs_concrete_sizes(self, device):
        def backward(x, grid, grad):
            if isinstance(x.shape[0], torch.SymInt):
                raise RuntimeError("Expected IntList but got GenericList")
            return grad * x, torch.ones_like(grid)

        def job(context):
            for batch in (2, 4, 5):
                x = torch.randn(batch, 3, 3, 3, requires_grad=True)
                y = aten.cudnn_grid_sampler(x.cos(), torch.zeros(batch, 3, 3, 2))
                with context:
                    y.sin().sum().backward()
            return x.grad

        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("cudnn_grid_sampler", lambda x, grid: x * 2, "CPU")
            for key in ("CPU", "Meta"):
                library.impl("cudnn_grid_sampler_backward", backward, key)
            self.assertSameAsEager(job, fullgraph=True)


instantiate_device_type_tests(TestKernels, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
