# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo.compiled_autograd import _enable
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestEagerBackwardState(TestCase):
    def forward(self, device, hook, backend=None):
        def fn(x):
            y = x.sin().t()
            y.register_hook(hook)
            return y.reshape(-1).cos().sum()

        x = torch.arange(6.0, device=device).reshape(2, 3).requires_grad_()
        if backend is None:
            return x, fn(x)
        with _enable(torch.compile):
            return x, torch.compile(fn, backend=backend, fullgraph=True)(x)

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_hook_on_an_intermediate(self, device, backend):
        def results(backend):
            seen = []
            x, loss = self.forward(device, lambda g: seen.append(g) or g * 2, backend)
            loss.backward(retain_graph=True)
            loss.backward()
            return x.grad, seen

        self.assertEqual(results(backend), results(None))
        self.assertEqual(counters["stats"]["unique_graphs"], 1)

    def test_error_of_the_hook(self, device):
        def hook(grad):
            raise KeyError("mine")

        _, loss = self.forward(device, hook, "aot_eager")
        with self.assertRaisesRegex(KeyError, "^'mine'$"):
            loss.backward()


instantiate_device_type_tests(
    TestEagerBackwardState, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
