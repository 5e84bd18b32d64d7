# Owner(s): ["module: inductor"]

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestSizeCarriers(TestCase):
    def test_each_call_gets_the_same_tensors(self, device):
        seen = []

        def compiler(gm):
            def run(inputs, sizes, *rest):
                seen.append(list(sizes))
                return gm(inputs, sizes, *rest)

            return run

        for length in (3, 3, 5):
            x = torch.ones(length, device=device, requires_grad=True)
            with torch.compiler.compiled_autograd(compiler, dynamic=True):
                x.mean().backward()
            self.assertEqual(x.grad, x / length)
        self.assertTrue(seen[0])
        for sizes in seen[1:]:
            self.assertEqual(list(map(id, sizes)), list(map(id, seen[0])))

    def test_pin_lengths_share_a_graph(self, device):
        counter = CompileCounterWithBackend("aot_eager")
        context = torch.compiler.compiled_autograd(
            torch.compile(backend=counter, dynamic=True), dynamic=True
        )
        for length in (3, 8, 3, 5):
            x = torch.ones(length, device=device, requires_grad=True)
            with context:
                x.mean().backward()
            self.assertEqual(x.grad, x / length)
        self.assertEqual(counter.frame_count, 1)

    def test_pin_inference_mode_and_an_empty_batch(self, device):
        context = torch.compiler.compiled_autograd(lambda gm: gm, dynamic=True)
        for length in (3, 0, 4, 3):
            x = torch.ones(length, device=device, requires_grad=True)
            loss = x.mean()
            with context, torch.inference_mode(length == 3):
                (grad,) = torch.autograd.grad(loss, x)
            self.assertEqual(grad, x / length)


instantiate_device_type_tests(TestSizeCarriers, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
