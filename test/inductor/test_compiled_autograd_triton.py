# Owner(s): ["module: compiled autograd"]

import unittest

from compiled_autograd_utils import CompiledAutogradTestCase
from triton_stand_in_utils import launches_on, scaling_kernel

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils._triton import has_triton_package


def launcher(factor, wrap=lambda kernel: kernel):
    kernel = scaling_kernel(factor)

    def launch(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        wrap(kernel)[(1,)](x.contiguous(), out)
        return out

    return launch


def op_of(name, factor):
    launch = launcher(factor, torch.library.wrap_triton)
    return torch.library.triton_op(f"_test_triton::{name}", launch, mutates_args=())


def as_triton_op(factor):
    forward, backward = op_of("forward", 2), op_of("backward", factor)
    forward.register_autograd(lambda ctx, grad: backward(grad))
    return forward


def as_function(factor):
    forward, backward = launcher(2), launcher(factor)

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Scale.apply


@unittest.skipUnless(has_triton_package(), "needs Triton")
class TestTriton(CompiledAutogradTestCase):
    def check(self, device, scale, factor, is_compiled, context):
        def forward(x):
            return scale(x.sin()).sum()

        x = torch.arange(4.0, device=device, requires_grad=True)
        loss = (torch.compile(forward, fullgraph=True) if is_compiled else forward)(x)
        with context:
            loss.backward()
        self.assertEqual(x.grad, x.cos() * factor)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)
        self.assertEqual(counters["graph_break"], {})

    def check_edited_kernel(self, device, make, is_compiled):
        context = torch.compiler.compiled_autograd(torch.compile(fullgraph=True))
        with launches_on(device):
            for factor in (5, 7, 5):
                torch._dynamo.reset()
                self.check(device, make(factor), factor, is_compiled, context)
        self.assertEqual(counters["compiled_autograd"]["captures"], 3)
        self.assertGreater(counters["inductor"]["fxgraph_cache_hit"], 0)

    @parametrize("make", [as_triton_op, as_function], lambda make: make.__name__)
    def test_edited_kernel_of_a_compiled_forward(self, device, make):
        self.check_edited_kernel(device, make, is_compiled=True)

    @parametrize("make", [as_triton_op, as_function], lambda make: make.__name__)
    def test_pin_edited_kernel_of_an_eager_forward(self, device, make):
        self.check_edited_kernel(device, make, is_compiled=False)

    def test_cached_forward_after_another_kernel(self, device):
        with launches_on(device):
            scale, other = as_triton_op(5), op_of("other", 7)
            self.check(device, scale, 5, True, torch.enable_grad())
            torch._dynamo.reset()  # which empties the table of kernels
            torch.compile(lambda x: other(x))(torch.ones(4, device=device))
            self.check(device, scale, 5, True, torch.compiler.compiled_autograd())
        self.assertEqual(counters["aot_autograd"]["autograd_cache_hit"], 1)


instantiate_device_type_tests(TestTriton, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
