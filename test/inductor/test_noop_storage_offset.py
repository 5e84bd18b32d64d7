# Owner(s): ["module: inductor"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("noop_test::increment_", mutates_args=["x"])
def increment_(x: torch.Tensor) -> None:
    x.add_(1)


COPIES = {"clone": torch.clone, "times_one": lambda t: t * 1}


class TestNoopStorageOffset(TestCase):
    @parametrize("copy", COPIES)
    @parametrize("v2", [False, True])
    def test_mutating_op_on_a_copy_of_an_input_at_an_offset(self, device, copy, v2):
        def fn(x):
            y = COPIES[copy](x)
            increment_(y)
            return y * 2

        torch._dynamo.reset()
        flat = torch.arange(32.0, device=device)
        with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
            self.assertEqual(torch.compile(fn)(flat[16:]), fn(flat[16:]))
        self.assertEqual(flat, torch.arange(32.0, device=device))


instantiate_device_type_tests(
    TestNoopStorageOffset, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
