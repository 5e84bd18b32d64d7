# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import EnableTestCase

import torch
from torch._inductor.test_case import run_tests
from torch._subclasses import FakeTensorMode
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestGradDtype(EnableTestCase):
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_accumulation(self, device, backend):
        def job(context):
            weight = torch.randn(4, device=device).bfloat16().requires_grad_()
            weight.grad_dtype = torch.float32
            for scale in 1, 2, 4:
                with context:
                    (weight.float() * scale).sum().backward()
            return weight.grad

        self.assertSameAsEager(job, backend, fullgraph=True)

    def test_fake_tensor_of_such_a_leaf(self, device):
        weight = torch.ones(4, device=device, dtype=torch.bfloat16, requires_grad=True)
        weight.grad_dtype = torch.float32
        weight.grad = torch.ones(4, device=device)
        fake = FakeTensorMode().from_tensor(weight)
        self.assertEqual((fake.dtype, fake.grad.dtype), (torch.bfloat16, torch.float32))


instantiate_device_type_tests(TestGradDtype, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
