# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import EnableTestCase, NoGradient

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestNoneOperands(EnableTestCase):
    def check(self, device, fn):
        def job(context):
            x = torch.randn(2, 3, 4, device=device, requires_grad=True)
            hidden = fn(x)
            with context:
                (NoGradient.apply(hidden).sum() + x.sin().sum()).backward()
            return x.grad, hidden.grad if hidden.retains_grad else None

        self.assertSameAsEager(job)

    def test_retain_grad(self, device):
        def fn(x):
            hidden = x * 2
            hidden.retain_grad()
            return hidden

        self.check(device, fn)

    def test_write_to_a_view(self, device):
        def fn(x):
            hidden = x * 2
            hidden[0].mul_(3)
            return hidden

        self.check(device, fn)

    def test_formula_that_leaves_none_to_its_kernel(self, device):
        def fn(x):
            return torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3)

        self.check(device, fn)


instantiate_device_type_tests(TestNoneOperands, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
