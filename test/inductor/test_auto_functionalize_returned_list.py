# Owner(s): ["module: functionalization"]

import torch
from torch import Tensor
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("returned_list_test::double_and_shift_", mutates_args=["x"])
def double_and_shift_(x: Tensor) -> list[Tensor]:
    x.mul_(2)
    return [x + 1, x + 2]


double_and_shift_.register_fake(lambda x: [torch.empty_like(x), torch.empty_like(x)])


class TestReturnedList(TestCase):
    @parametrize("backend", ["aot_eager", "inductor"])
    @parametrize("v2", [False, True])
    def test_items_are_used(self, device, backend, v2):
        def fn(x):
            a, b = double_and_shift_(x)
            return a * b + x

        x = torch.arange(3.0, device=device)
        eager_x = x.clone()
        with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
            self.assertEqual(
                torch.compile(fn, backend=backend, fullgraph=True)(x), fn(eager_x)
            )
        self.assertEqual(x, eager_x)


instantiate_device_type_tests(TestReturnedList, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
