# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import leaf

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestBackwardState(TestCase):
    def test_hook_of_a_compiled_forward_runs_in_each_backward(self, device):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def forward(x):
            y = x.sin()
            y.register_hook(lambda grad: grad * 2)
            return y.sum()

        x = leaf(device, 1, 2)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss = forward(x)
            for _ in range(3):
                loss.backward(retain_graph=True)
        self.assertEqual(x.grad, 6 * x.cos())
        self.assertEqual(counters["compiled_autograd"]["captures"], 2)


instantiate_device_type_tests(TestBackwardState, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
