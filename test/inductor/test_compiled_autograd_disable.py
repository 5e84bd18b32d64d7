# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo import compiled_autograd, config
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestDisable(TestCase):
    def test_inner_disable_does_not_end_the_outer(self, device):
        with config.patch(compiled_autograd=True):
            backward = torch.compile(lambda loss: loss.backward(), backend="eager")

        def captures_after_a_step():
            x = torch.ones(2, device=device, requires_grad=True)
            backward(x.sin().sum())
            self.assertEqual(x.grad, x.cos())
            return counters["compiled_autograd"]["captures"]

        with compiled_autograd._disable():
            with compiled_autograd._disable():
                pass
            self.assertEqual(captures_after_a_step(), 0)
        self.assertEqual(captures_after_a_step(), 1)


instantiate_device_type_tests(TestDisable, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
