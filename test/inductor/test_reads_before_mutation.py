# Owner(s): ["module: inductor"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("reads_test::cube_", mutates_args=["x"])
def cube_(x: torch.Tensor) -> None:
    x.pow_(3)


@torch.library.custom_op("reads_test::cube_each_", mutates_args=["xs"])
def cube_each_(xs: list[torch.Tensor]) -> None:
    for x in xs:
        x.pow_(3)


WRITES = {
    "whole": cube_,
    "view": lambda t: cube_(t[1:, 1:3]),
    "list": lambda t: cube_each_([t]),
}


class TestReadsBeforeMutation(TestCase):
    @parametrize("name", WRITES)
    def test_earlier_read_gets_the_old_values(self, device, name):
        # An inference graph is reordered, which puts the read after the op, on a copy.
        def fn(x, weight):
            product = x @ x
            before = product.sin()
            WRITES[name](product)
            return before + product, weight * 2

        x = torch.linspace(0, 1, 16, device=device).view(4, 4)
        weight = torch.ones(2, device=device, requires_grad=True)
        self.assertEqual(torch.compile(fn, fullgraph=True)(x, weight), fn(x, weight))


instantiate_device_type_tests(
    TestReadsBeforeMutation, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
