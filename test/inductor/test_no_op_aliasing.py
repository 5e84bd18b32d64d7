# Owner(s): ["module: inductor"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestNoOpAliasing(TestCase):
    def test_results_have_their_own_storage(self, device):
        def fn(x):
            total = x.sum(0)
            return total.clone(), total * 1.0, (total + 0) / 1, (x * 1).t()

        x = torch.randn(3, 4, device=device)
        results = torch.compile(fn, fullgraph=True)(x)
        self.assertEqual(results, fn(x))
        self.assertEqual(len({t.data_ptr() for t in (x, *results)}), 5)

    def test_accumulation_leaves_a_hooks_copy_alone(self, device):
        x, copies = torch.ones(3, device=device, requires_grad=True), []
        x.register_hook(lambda grad: copies.append(grad.clone()) or grad * 1.0)
        with torch._dynamo.compiled_autograd._enable(torch.compile(fullgraph=True)):
            x.sin().sum().backward()
        x.sin().sum().backward()
        self.assertEqual(copies, [x.detach().cos()] * 2)


instantiate_device_type_tests(TestNoOpAliasing, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
