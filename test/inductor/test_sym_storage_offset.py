# Owner(s): ["module: inductor"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


@torch.library.custom_op("sym_offset_test::bump_", mutates_args=["t"])
def bump_(t: torch.Tensor) -> None:
    t.add_(1)


class TestSymStorageOffset(TestCase):
    def test_mutating_op_on_a_strided_view(self, device):
        def fn(t):
            before = t.clone()
            bump_(t[1:].t())
            return before @ t

        compiled = torch.compile(fn, fullgraph=True, dynamic=True)
        for n in (4, 5):
            actual = torch.arange(3.0 * n * n, device=device).view(3, n, n)
            expected = actual.clone()
            self.assertEqual(compiled(actual[2]), fn(expected[2]))
            self.assertEqual(actual, expected)


instantiate_device_type_tests(TestSymStorageOffset, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
