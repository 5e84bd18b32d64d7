# Owner(s): ["module: higher order operators"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def python_loop(cond_fn, body_fn, carries):
    while cond_fn(*carries):
        carries = body_fn(*carries)
    return carries


class TestCarries(TestCase):
    def check(self, start, weight, backend):
        def body(i, x):
            return i + 1, (x * weight).sin()

        def fn(loop):
            carries = torch.tensor(0), start(weight)
            return loop(lambda i, x: i < 3, body, carries)[1].abs().sum()

        compiled = torch.compile(fn, backend=backend, fullgraph=True)
        results = compiled(torch.while_loop), fn(python_loop)
        self.assertEqual(*(torch.autograd.grad(y, weight) for y in results))

    @parametrize("backend", ["eager", "aot_eager"])
    def test_start_that_does_not_require_grad(self, device, backend):
        weight = torch.rand(3, device=device, requires_grad=True)
        self.check(torch.ones_like, weight, backend)

    @parametrize("backend", ["eager", "aot_eager"])
    def test_complex(self, device, backend):
        weight = torch.rand(3, device=device, dtype=torch.cfloat, requires_grad=True)
        self.check(torch.cos, weight, backend)


instantiate_device_type_tests(TestCarries, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
