# Owner(s): ["module: inductor"]

import torch
from torch import Tensor
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("buffers_test::scale_and_shift_", mutates_args=["a", "b"])
def scale_and_shift_(a: Tensor, b: Tensor) -> None:
    a.mul_(2)
    b.add_(1)


CALLS = {
    "same_view": lambda y: scale_and_shift_(y[1:], y[1:]),
    "row_and_column": lambda y: scale_and_shift_(y[1:], y[:, 1:]),
    "base_at_an_offset": lambda y: scale_and_shift_((z := y[1:].detach())[1:], z),
    "base_with_gaps": lambda y: scale_and_shift_((z := y[:, 1:].detach())[1:], z),
}
VIEWS = {
    "row": lambda y: y[1],
    "column": lambda y: y[:, 1],
    "stepped": lambda y: y[::2],
}


class TestMutatedBuffers(TestCase):
    def check(self, device, call, dynamic=False):
        def fn(x):
            y = x.cos()
            call(y)
            return y * 2

        torch._dynamo.reset()
        x = torch.randn(3, 4, device=device)
        self.assertEqual(torch.compile(fn, fullgraph=True, dynamic=dynamic)(x), fn(x))

    @parametrize("call", CALLS)
    def test_overlapping_views_of_an_intermediate(self, device, call):
        self.check(device, CALLS[call])

    @parametrize("view", VIEWS)
    @torch._inductor.config.patch(enable_auto_functionalized_v2=False)
    def test_v1_on_part_of_an_intermediate(self, device, view):
        self.check(device, lambda y: scale_and_shift_(VIEWS[view](y), y + 1))

    @torch._inductor.config.patch(enable_auto_functionalized_v2=False)
    def test_v1_at_a_symbolic_offset(self, device):
        self.check(device, lambda y: scale_and_shift_(y[-1], y[0]), dynamic=True)


instantiate_device_type_tests(TestMutatedBuffers, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
