# Owner(s): ["module: aotdispatch"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestZeroTensorViews(TestCase):
    @parametrize("backend", ["aot_eager", "inductor"])
    @parametrize("dynamic", [False, True])
    def test_gradient_of_sgn_passes_views(self, device, backend, dynamic):
        def fn(x):
            return x.view(2, -1).t().reshape(-1).sgn() * x.view(-1).abs().sgn()

        x = torch.randn(2, 3, device=device, requires_grad=True)
        compiled = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)
        results = [(y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled, fn)]
        self.assertEqual(*results)


instantiate_device_type_tests(TestZeroTensorViews, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
