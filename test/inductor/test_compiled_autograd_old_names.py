# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestOldNames(TestCase):
    def test_enable_and_disable(self, device):
        counter = CompileCounter()
        x = torch.ones(2, device=device, requires_grad=True)
        with compiled_autograd.enable(torch.compile(backend=counter)):
            with compiled_autograd.disable():
                x.sin().sum().backward()
            self.assertEqual(counter.frame_count, 0)
            x.sin().sum().backward()
        self.assertEqual(counter.frame_count, 1)
        self.assertEqual(x.grad, 2 * x.cos())


instantiate_device_type_tests(TestOldNames, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
