# Owner(s): ["module: inductor"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op(
    "mutated_results::cube_", mutates_args=["x"], tags=torch.Tag.inplace
)
def cube_(x: torch.Tensor) -> torch.Tensor:
    return x.pow_(3)


@torch.library.custom_op(
    "mutated_results::cube", mutates_args=["out"], tags=torch.Tag.out
)
def cube(x: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    return out.copy_(x**3)


@torch.library.custom_op(
    "mutated_results::bounds", mutates_args=["low", "high"], tags=torch.Tag.out
)
def bounds(
    x: torch.Tensor, *, low: torch.Tensor, high: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return low.copy_(x - 1), high.copy_(x + 1)


def written_twice(x):
    before = x @ x
    return before.clone(), cube_(cube_(before))


CALLS = {
    "inplace": lambda x: [cube_(x + 1)],
    "inplace_on_a_product": lambda x: [cube_(x @ x)],
    "written_twice": written_twice,
    "out": lambda x: [cube(x, out=torch.empty_like(x))],
    "two_outs": lambda x: bounds(x, low=torch.empty_like(x), high=torch.empty_like(x)),
}


class TestMutatedResults(TestCase):
    @parametrize(
        "name, dynamic", [*((name, False) for name in CALLS), ("two_outs", True)]
    )
    def test_result_outlives_later_allocations(self, device, name, dynamic):
        def fn(x):
            results = CALLS[name](x)
            return results, [(t.sin() @ t).cos() @ t for t in results]

        x = torch.linspace(0, 0.5, 16, device=device, dtype=torch.float64).view(4, 4)
        self.assertEqual(torch.compile(fn, fullgraph=True, dynamic=dynamic)(x), fn(x))


instantiate_device_type_tests(TestMutatedResults, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
