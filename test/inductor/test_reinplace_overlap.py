# Owner(s): ["module: inductor"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestReinplaceOverlap(TestCase):
    def test_block_that_is_returned_keeps_its_values(self, device):
        def fn(x):
            product = x @ x
            block = product[1:, 1:3]
            return block, torch.diagonal_scatter(product, x[0])

        x = torch.randn(4, 4, device=device)
        self.assertEqual(torch.compile(fn, fullgraph=True)(x), fn(x))

    def test_backward_through_a_gradient(self, device):
        def energy(x):
            y = x * 3
            y[1:, 1:3].tanh_()
            return (y @ y.t()).sin().sum()

        def run(force):
            return torch.autograd.grad(force(x).sum(), x)

        x = torch.randn(4, 4, device=device, dtype=torch.double, requires_grad=True)
        force = torch.func.grad(energy)
        self.assertEqual(run(torch.compile(force, fullgraph=True)), run(force))


instantiate_device_type_tests(TestReinplaceOverlap, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
