"""Adding a weight's gradient to .grad in the kernel that computes it."""

from fake_gpu import tensor
from fake_inductor import FakeCudaTestCase

import torch
import torch.nn.functional as F
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


WEIGHT = "empty_strided_cuda((96, 64)"


@instantiate_parametrized_tests
class TestAccumulation(FakeCudaTestCase):
    def accumulate(self, forward, dtype):
        weight = tensor(96, 64, dtype=dtype)
        weight.grad = grad = tensor(96, 64, dtype=dtype, grad=False)
        for length in 20, 28, 25:
            loss = forward(length, weight).sin().sum()
            with torch.compiler.compiled_autograd():
                loss.backward()
        self.assertIs(weight.grad, grad)
        self.assertCompiled(captures=2, graphs=2)
        self.assertNotIn(WEIGHT, "".join(self.graphs))

    @parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_linear(self, dtype):
        self.accumulate(lambda n, w: F.linear(tensor(n, 64, dtype=dtype), w), dtype)
        total, *_ = self.kernels.calls["addmm_"]
        self.assertEqual(total, ("cuda:0", dtype, [64, 1]))

    def test_tied_embedding(self):
        def forward(length, weight):
            tokens = tensor(length, dtype=torch.int64, grad=False)
            return F.linear(F.embedding(tokens, weight).tanh(), weight)

        self.accumulate(forward, torch.float32)
        self.assertIn("addmm_", self.kernels.calls)
        self.assertIn("tl.atomic_add", "".join(self.launches))

    def test_cast_is_part_of_the_matmul(self):
        def forward(length, weight):
            return F.linear(tensor(length, 64).bfloat16(), weight.bfloat16())

        self.accumulate(forward, torch.float32)
        self.assertIn("_widened_addmm_", self.kernels.calls)
