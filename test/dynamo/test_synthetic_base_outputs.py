# Owner(s): ["module: aotdispatch"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


VIEWS = {
    "transpose": lambda t: t.t(),
    "flat": lambda t: t.view(-1),
    "row": lambda t: t[1],
}


class TestSyntheticBaseOutputs(TestCase):
    @parametrize("view", VIEWS)
    def test_view_of_a_merged_input(self, device, view):
        def fn(a, b):
            a.neg_()
            return VIEWS[view](b)

        def run(fn):
            base = torch.arange(12.0, device=device).view(3, 2, 2).clone()
            result = fn(base[2], base[2])
            result.add_(100)
            return result, base

        self.assertEqual(
            run(torch.compile(fn, backend="aot_eager", fullgraph=True)), run(fn)
        )


instantiate_device_type_tests(
    TestSyntheticBaseOutputs, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
