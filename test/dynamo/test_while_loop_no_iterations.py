# Owner(s): ["module: higher order operators"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestNoIterations(TestCase):
    @parametrize("backend", ["eager", "aot_eager", "inductor"])
    def test_gradients(self, device, backend):
        x, weight = (torch.rand(3, device=device, requires_grad=True) for _ in "xw")

        def body(left, x):
            return left - 1, (x * weight).sin()

        @torch.compile(backend=backend, fullgraph=True)
        def loop(count):
            return torch.while_loop(lambda left, x: left > 0, body, (count, x))[1]

        def grads(y):
            return torch.autograd.grad(y.sum(), (x, weight), materialize_grads=True)

        for count in range(3):
            expected = x
            for _ in range(count):
                expected = body(0, expected)[1]
            self.assertEqual(grads(loop(torch.tensor(count))), grads(expected))


instantiate_device_type_tests(TestNoIterations, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
