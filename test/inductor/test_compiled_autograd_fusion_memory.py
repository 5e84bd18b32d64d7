# Owner(s): ["module: compiled autograd"]

import itertools

from compiled_autograd_utils import CompiledAutogradTestCase

import torch
from torch._inductor import config, metrics
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


DEPTH, SIZE = 20, 1024
UNBOUNDED = {"max_fusion_allocation_ratio": 1e9}


@torch.library.custom_op("fusion_memory::keep_", mutates_args=("last",))
def keep_(last: torch.Tensor, value: torch.Tensor) -> None:
    last.copy_(value)


class KeepGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, last):
        ctx.save_for_backward(x, weight, last)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight, last = ctx.saved_tensors
        keep_(last, grad)
        return grad * weight, grad * x, None


class Model(torch.nn.Module):
    def __init__(self, device, keeps=True):
        super().__init__()
        self.keeps = keeps
        self.x = torch.randn(SIZE, device=device)
        self.weights = torch.nn.ParameterList(
            1 + torch.randn(SIZE, device=device) / 10 for _ in range(DEPTH)
        )
        self.lasts = [torch.zeros(SIZE, device=device) for _ in range(DEPTH)]

    def forward(self):
        x = self.x
        for weight, last in zip(self.weights, self.lasts):
            x = KeepGrad.apply(x, weight, last) if self.keeps else x * weight
        return x.sum()

    def step(self, context):
        self.zero_grad()
        with context:
            self().backward()
        return [weight.grad for weight in self.weights], self.lasts

    def peak_bytes(self, context):
        self.step(context)
        self.zero_grad()
        profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        with profile:
            self.step(context)
        changes = sorted(
            (event.start_ns(), event.nbytes())
            for event in profile.kineto_results.events()
            if event.name() == "[memory]"
            and event.device_type().name.lower() == self.x.device.type
        )
        return max(itertools.accumulate(size for _, size in changes))


class TestFusionMemory(CompiledAutogradTestCase):
    def setUp(self):
        super().setUp()
        metrics.reset()

    def peak_over_eager(self, device, **options):
        peaks = []

        def job(context):
            model = Model(device)
            peaks.append(model.peak_bytes(context))
            return model.step(context)

        self.assertSameAsEager(job, backend=None, regional=False, **options)
        return peaks[1] / peaks[0]

    @parametrize("dynamic", [False, True])
    def test_peak_is_near_eager(self, device, dynamic):
        self.assertLess(self.peak_over_eager(device, dynamic=dynamic), 1.2)
        self.assertIsNone(config.max_fusion_allocation_ratio)

    def test_pin_users_ratio_is_kept(self, device):
        with config.patch(UNBOUNDED):
            self.assertGreater(self.peak_over_eager(device), 1.5)

    def test_pin_results_that_are_alive_together_are_fused(self, device):
        def job(context):
            return Model(device, keeps=False).step(context)

        self.assertSameAsEager(job, backend=None, regional=False)
        self.assertLessEqual(metrics.generated_kernel_count, 2)

    def test_pin_function_that_a_hook_compiles_is_not_bounded(self, device):
        ratios = []

        def backend(gm, example_inputs):
            ratios.append(getattr(config, "max_fusion_allocation_ratio", None))
            return gm

        def job(context):
            x = torch.randn(4, device=device, requires_grad=True)
            hook = torch.compile(lambda grad: grad.cos(), backend=backend)
            x.register_hook(torch.compiler.disable(lambda grad: hook(grad)))
            torch._dynamo.reset_code_caches()
            with context:
                x.sin().sum().backward()
            return x.grad

        self.assertSameAsEager(job)
        self.assertEqual(ratios, [None, None])


instantiate_device_type_tests(TestFusionMemory, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
