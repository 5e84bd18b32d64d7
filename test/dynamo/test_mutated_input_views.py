# Owner(s): ["module: aotdispatch"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


WRITES = {"whole": lambda t: t.neg_(), "row": lambda t: t[0].neg_()}
INPUTS = {"offset": lambda t: t[4:], "columns": lambda t: t[:, 1:4]}


class TestMutatedInputViews(TestCase):
    def check(self, device, write, part):
        def fn(t):
            WRITES[write](t)
            return t[1 : t.size(0) - 1]

        def run(fn):
            base = torch.arange(54.0, device=device).view(9, 6).clone()
            result = fn(INPUTS[part](base).detach())
            result.add_(100)
            return result, base

        compiled = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)
        self.assertEqual(run(compiled), run(fn))

    def test_view_with_a_dynamic_size(self, device):
        self.check(device, "whole", "columns")

    @parametrize(
        "write, part", [("whole", "offset"), ("row", "offset"), ("row", "columns")]
    )
    def test_pin_view_with_a_dynamic_size(self, device, write, part):
        self.check(device, write, part)


instantiate_device_type_tests(
    TestMutatedInputViews, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
