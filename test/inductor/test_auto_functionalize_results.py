# Owner(s): ["module: functionalization"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op(
    "results_test::double_", mutates_args=["x"], tags=torch.Tag.inplace
)
def double_(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(2)


@torch.library.custom_op(
    "results_test::split", mutates_args=["low", "high"], tags=torch.Tag.out
)
def split(
    x: torch.Tensor, *, low: torch.Tensor, high: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return low.copy_(x - 1), high.copy_(x + 1)


def write_to_result(x):
    y = x + 1
    double_(double_(y[1:])).add_(1)
    return y


def write_to_argument(x):
    y = x + 1
    result = double_(y)
    y.add_(1)
    return result


def write_to_out_results(x):
    low, high = torch.empty_like(x), torch.empty_like(x)
    first, second = split(x, low=low, high=high)
    first.mul_(3)
    high.mul_(5)
    return low + second


PROGRAMS = [write_to_result, write_to_argument, write_to_out_results]


class TestResults(TestCase):
    @parametrize("fn", PROGRAMS, name_fn=lambda fn: fn.__name__)
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_compiled(self, device, fn, backend):
        x = torch.arange(4.0, device=device)
        self.assertEqual(torch.compile(fn, backend=backend, fullgraph=True)(x), fn(x))

    def test_exported_and_decomposed(self, device):
        def fn(x):
            return [program(x) for program in PROGRAMS]

        class Model(torch.nn.Module):
            def forward(self, x):
                return fn(x)

        x = torch.arange(4.0, device=device)
        program = torch.export.export(Model(), (x,)).run_decompositions({})
        self.assertEqual(program.module()(x), fn(x))

    def test_input_is_returned_as_itself(self, device):
        x = torch.ones(2, device=device)
        self.assertIs(torch.compile(double_, backend="aot_eager", fullgraph=True)(x), x)
        self.assertEqual(x, torch.full_like(x, 2))


instantiate_device_type_tests(TestResults, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
