# Owner(s): ["module: inductor"]

import torch
from torch._dynamo.testing import CompileCounter
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestBackwardGuards(TestCase):
    @parametrize("first_marks", [[], [0]])
    def test_new_mark_on_a_saved_tensor_does_not_recompile(self, device, first_marks):
        counter = CompileCounter()
        context = torch.compiler.compiled_autograd(torch.compile(backend=counter))
        weight = torch.ones(4, 3, device=device, requires_grad=True)
        for marks in (first_marks, [0, 1]):
            x = torch.randn(4, 3, device=device)
            for dim in marks:
                torch._dynamo.maybe_mark_dynamic(x, dim)
            weight.grad = None
            with context:
                (weight * x).sum().backward()
            self.assertEqual(weight.grad, x)
        self.assertEqual(counter.frame_count, 1)


instantiate_device_type_tests(TestBackwardGuards, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
