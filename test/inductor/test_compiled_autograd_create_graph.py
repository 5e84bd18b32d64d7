# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import leaf, nonreentrant

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize, subtest


def offloaded(fn, x):
    with torch.autograd.graph.save_on_cpu():
        return fn(x)


class TestCreateGraph(TestCase):
    @parametrize(
        "wrap",
        [
            subtest(nonreentrant, name="checkpoint"),
            subtest(offloaded, name="offloaded"),
        ],
    )
    def test_gradient_penalty(self, device, wrap):
        def penalized():
            x = leaf(device, 1, 2)
            y = wrap(torch.tanh, x * x).sum()
            (slope,) = torch.autograd.grad(y, x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), x)

        expected = penalized()
        with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
            with self.assertWarnsRegex(UserWarning, "create_graph=True and saved"):
                self.assertEqual(penalized(), expected)


instantiate_device_type_tests(TestCreateGraph, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
