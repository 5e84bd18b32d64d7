# Owner(s): ["module: inductor"]

import torch
from torch._inductor import metrics
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


@torch.library.custom_op("fusion_allocation::keep_", mutates_args=("last",))
def keep_(last: torch.Tensor, value: torch.Tensor) -> None:
    last.copy_(value)


def chain(x, weights, lasts):
    for weight, last in zip(weights, lasts):
        keep_(last, x := x * weight)
    return x


class TestFusionAllocation(TestCase):
    def kernels(self, device, ratio):
        x, *rest = (torch.rand(64, device=device) for _ in range(41))
        weights, lasts = rest[:20], rest[20:]
        twins = [last.clone() for last in lasts]
        torch._dynamo.reset()
        metrics.reset()
        options = {"max_fusion_allocation_ratio": ratio}
        compiled = torch.compile(chain, fullgraph=True, options=options)
        result = compiled(x, weights, lasts)
        self.assertEqual((result, lasts), (chain(x, weights, twins), twins))
        return metrics.generated_kernel_count

    def test_results_that_need_not_be_alive_together_are_not_all_fused(self, device):
        self.assertEqual(self.kernels(device, None), 1)
        self.assertGreater(self.kernels(device, 0.05), 3)


instantiate_device_type_tests(TestFusionAllocation, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
