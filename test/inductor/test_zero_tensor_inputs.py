# Owner(s): ["module: inductor"]

import torch
from torch._dynamo import compiled_autograd
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestZeroTensorInputs(TestCase):
    @parametrize("expanded", [False, True])
    def test_input(self, device, expanded):
        def fn(x, y):
            return (x + y).sin()

        compiled, x = torch.compile(fn, fullgraph=True), torch.rand(3, 4, device=device)
        zero = torch._efficientzerotensor(4 if expanded else (3, 4), device=device)
        for y in x.cos(), zero.expand(3, 4):
            self.assertEqual(compiled(x, y), fn(x, y))

    def test_backward_of_a_jvp(self, device):
        def loss(w):
            def fn(x):
                return (x.sin() * w.exp() + x * w * w).sin()

            return torch.func.jvp(fn, (w * 2,), (torch.ones_like(w),))[1].square().sum()

        w = torch.linspace(0.1, 1, 4, device=device, requires_grad=True)
        expected, value = torch.autograd.grad(loss(w), w), loss(w)
        with compiled_autograd._enable(torch.compile(fullgraph=True)):
            value.backward()
        self.assertEqual((w.grad,), expected)


instantiate_device_type_tests(TestZeroTensorInputs, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
