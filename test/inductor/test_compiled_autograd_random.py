# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import CompiledAutogradTestCase, leaf

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.rand_like(grad)  # which only advances the generator
        return torch.dropout(grad, 0.5, True)


class TestRandom(CompiledAutogradTestCase):
    def test_default_compiler_draws_as_eager(self, device):
        def job(context):
            x = leaf(device, *range(8))
            x.register_hook(lambda grad: grad + torch.randn_like(grad))
            with context:
                Noisy.apply(x).square().sum().backward()
            return x.grad, torch.rand(2, device=device)

        self.assertSameAsEager(job, backend=None)
        self.assertEqual(counters["stats"]["unique_graphs"], 1)
        self.assertFalse(torch._inductor.config.fallback_random)


instantiate_device_type_tests(TestRandom, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
