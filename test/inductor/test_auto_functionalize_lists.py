# Owner(s): ["module: functionalization"]

import torch
from torch import Tensor
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("lists_test::double_all_", mutates_args=["xs"])
def double_all_(xs: list[Tensor | None]) -> None:
    for x in xs:
        if x is not None:
            x.mul_(2)


@torch.library.custom_op("lists_test::shift_", mutates_args=["xs"])
def shift_(x: Tensor, xs: list[Tensor | None]) -> Tensor:
    return x + len(xs)


shift_.register_fake(lambda x, xs: torch.empty_like(x))


def with_only_missing_entries(x):
    return shift_(x, [None, None]) * 2


def with_a_missing_entry(x):
    y = x + 1
    double_all_([None, x, y])
    return y


class TestListSignatures(TestCase):
    @parametrize(
        "fn",
        [with_a_missing_entry, with_only_missing_entries],
        lambda f: f.__name__,
    )
    @parametrize("backend", ["aot_eager", "inductor"])
    @parametrize("v2", [False, True])
    def test_equals_eager(self, device, fn, backend, v2):
        torch._dynamo.reset()
        actual, expected = (torch.arange(3.0, device=device) for _ in range(2))
        with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
            result = torch.compile(fn, backend=backend, fullgraph=True)(actual)
        self.assertEqual((result, actual), (fn(expected), expected))


instantiate_device_type_tests(TestListSignatures, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
