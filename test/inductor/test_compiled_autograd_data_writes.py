# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import CompiledAutogradTestCase, leaf

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestDataWrites(CompiledAutogradTestCase):
    def test_gradients_move_to_another_buffer(self, device):
        def job(context):
            a, b = leaf(device, 1, 2), leaf(device, 3, 4)
            old, new = torch.ones(4, device=device), torch.zeros(12, device=device)
            a.grad, b.grad = old[:2], old[2:]

            def move(_):
                for param, view in ((a, new[8:10]), (b, new[10:])):
                    param.grad.data = view.copy_(param.grad)

            a.register_post_accumulate_grad_hook(move)
            with context:
                (b.sin() * a.cos()).sum().backward()
            return a.grad, b.grad, old, new, b.grad.storage_offset()

        self.assertSameAsEager(job)


instantiate_device_type_tests(TestDataWrites, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
