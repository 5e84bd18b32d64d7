# Owner(s): ["module: compiled autograd"]


from compiled_autograd_utils import CompiledAutogradTestCase, leaf

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestGradientCasts(CompiledAutogradTestCase):
    def test_pin_hook_sees_the_grad_dtype(self, device):
        def job(context):
            x, seen = leaf(device, 1, 2), []
            x.grad_dtype = torch.float64
            x.register_hook(lambda grad: seen.append(grad))
            with context:
                (x.sin() + x.cos()).sum().backward()
            return x.grad, seen

        self.assertSameAsEager(job)

    def test_pin_terms_are_cast_before_they_are_summed(self, device):
        def job(context):
            x = leaf(device, 1).detach().bfloat16().requires_grad_()
            x.grad_dtype = torch.float32
            with context:
                (x * 256 + x * 1).backward()
            return x.grad

        self.assertSameAsEager(job)

    @parametrize("accumulate", [False, True])
    def test_grad_dtype_changes_between_steps(self, device, accumulate):
        def job(context):
            results = []
            for dtype in (torch.float64, torch.float32, torch.bfloat16, None):
                x = leaf(device, 1, 2)
                x.grad_dtype = dtype
                x.register_hook(results.append)
                with context:
                    if accumulate:
                        x.sin().sum().backward()
                        results.append(x.grad)
                    else:
                        results += torch.autograd.grad(x.sin().sum(), [x])
            return results

        self.assertSameAsEager(job)

    def test_autocast_around_the_backward_of_a_compiled_forward(self, device):
        forward = torch.compile(torch.mm, backend="aot_eager")

        def job(context):
            results = []
            for enabled in (False, True):
                x = torch.ones(2, 2, device=device, requires_grad=True)
                y = x * 2
                y.register_hook(lambda grad: results.append(grad))
                loss = forward(y, y.detach()).sum()
                with context, torch.autocast(x.device.type, enabled=enabled):
                    loss.backward()
                results.append(x.grad)
            return results

        self.assertSameAsEager(job)


instantiate_device_type_tests(TestGradientCasts, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
