# Owner(s): ["module: functionalization"]

import io

import torch
from torch import Tensor
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("aliasing_test::scale_and_shift_", mutates_args=["a", "b"])
def scale_and_shift_(a: Tensor, b: Tensor) -> None:
    a.mul_(2)
    b.add_(1)


@torch.library.custom_op("aliasing_test::double_then_add_", mutates_args=["out"])
def double_then_add_(out: Tensor, other: Tensor, more: list[Tensor]) -> None:
    out.mul_(2)
    out.add_(other.sum() + sum(t.sum() for t in more))


CALLS = {
    "both_mutated": lambda x: scale_and_shift_(x[:3], x[1:]),
    "both_mutated_detached": lambda x: scale_and_shift_(x.detach()[:2], x.detach()[2:]),
    "read_only": lambda x: double_then_add_(x, x, []),
    "read_only_view": lambda x: double_then_add_(x[1:], x[::2], []),
    "read_only_detached": lambda x: double_then_add_(x[1:].detach(), x.detach(), []),
    "read_only_in_a_list": lambda x: double_then_add_(x, x + 1, [x * 3, x[:2]]),
}


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        y = x + 1
        self.call(x)
        self.call(y)
        return y * 2


class TestAliasedArguments(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def check(self, device, call, convert):
        actual, expected = (torch.arange(8.0, device=device) for _ in range(2))
        model = Model(call)
        result = convert(model, actual[2:6].clone())(actual[2:6])
        self.assertEqual((result, actual), (model(expected[2:6]), expected))

    def check_v1(self, device, call):
        with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
            self.check(
                device, CALLS[call], lambda m, _: torch.compile(m, backend="aot_eager")
            )

    @parametrize("call", [call for call in CALLS if call != "both_mutated_detached"])
    def test_v1(self, device, call):
        self.check_v1(device, call)

    def test_pin_v1_with_disjoint_aliases(self, device):
        self.check_v1(device, "both_mutated_detached")

    @parametrize("call", [call for call in CALLS if call != "both_mutated"])
    def test_v2_with_inductor(self, device, call):
        self.check(device, CALLS[call], lambda m, _: torch.compile(m))

    def check_saved_and_loaded(self, device, call):
        def convert(model, x):
            saved = io.BytesIO()
            torch.export.save(
                torch.export.export(model, (x,)).run_decompositions(), saved
            )
            return torch.export.load(io.BytesIO(saved.getvalue())).module()

        self.check(device, CALLS[call], convert)

    def test_exported_with_a_read_only_view(self, device):
        self.check_saved_and_loaded(device, "read_only_view")

    def test_pin_exported_with_both_mutated(self, device):
        self.check_saved_and_loaded(device, "both_mutated")

    def test_aliases_of_two_dtypes_are_refused(self, device):
        def fn(x):
            double_then_add_(x, x.view(torch.int32), [])

        with self.assertRaisesRegex(
            RuntimeError, "double_then_add_.*'out' and 'other' may overlap"
        ):
            torch.compile(fn, backend="aot_eager")(torch.ones(2, device=device))

    @torch._export.config.patch(enable_auto_functionalized_v2_for_export=False)
    def test_pin_disjoint_views_stay_with_v1(self, device):
        model = Model(lambda x: scale_and_shift_(x[:, 0:2], x[:, 2:4]))
        program = torch.export.export(model, (torch.ones(3, 4, device=device),))
        targets = {node.target for node in program.run_decompositions().graph.nodes}
        self.assertIn(torch.ops.higher_order.auto_functionalized, targets)
        self.assertNotIn(torch.ops.higher_order.auto_functionalized_v2, targets)


instantiate_device_type_tests(TestAliasedArguments, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
