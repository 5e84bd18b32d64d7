# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import CompiledAutogradTestCase

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.compile(backend="aot_eager")
def model(x, weights):
    return (torch.stack(weights) * x).sin()


class TestOwnBackward(CompiledAutogradTestCase):
    def setUp(self):
        super().setUp()
        override = {"compiled_autograd_kwargs_override": {"backend": "aot_eager"}}
        self.enterContext(torch._dynamo.config.patch(override))

    def job(self, device, change=None):
        def job(context):
            weights = [
                torch.randn(2, device=device).requires_grad_() for _ in range(64)
            ]
            x = torch.randn(2, device=device, requires_grad=True)
            for weight in weights:
                if change == "accumulation":
                    weight.grad = torch.ones_like(weight)
                if change == "hooks":
                    weight.register_hook(lambda grad: grad * 2)
            for _ in range(20 if change == "eager_part" else 1):
                x = x.tanh()
            loss = model(x, weights).square().mean()
            with context:
                loss.backward()
            return [weight.grad for weight in weights]

        return job

    def test_is_left_to_the_eager_engine(self, device):
        results = []
        for enabled in (False, True):
            torch.manual_seed(0)
            context = torch.compiler.compiled_autograd(enabled=enabled)
            results.append(self.job(device)(context))
        self.assertEqual(*results)
        (row,) = torch.compiler.compiled_autograd_report()
        self.assertEqual((row.backwards, row.captures, row.fallbacks), (1, 0, 0))
        self.assertRegex(*row.reasons, "has a compiled backward already")
        self.assertEqual(counters["stats"]["unique_graphs"], 1)

    @parametrize("change", ["accumulation", "hooks", "eager_part"])
    def test_pin_is_inlined_if_there_is_more(self, device, change):
        self.assertSameAsEager(self.job(device, change), backend=None)

    def test_pin_is_inlined_on_request(self, device):
        self.assertSameAsEager(self.job(device), backend=None, regional=False)


instantiate_device_type_tests(TestOwnBackward, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
