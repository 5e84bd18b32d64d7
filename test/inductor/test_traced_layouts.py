# Owner(s): ["module: inductor"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("traced_layouts::bump_", mutates_args=["t"])
def bump_(t: torch.Tensor) -> None:
    t.add_(1)


INPUTS = {"offset": lambda t: t.view(4, 3, 3)[2], "columns": lambda t: t[1, :, 3:]}
WRITES = {
    "index_put": lambda t, rows: t.index_put_((rows,), t[:2] * 2),
    "diagonal": lambda t, rows: t.diagonal().fill_(2),
    "block": lambda t, rows: t[1:, 1:].sin_(),
}


class TestTracedLayouts(TestCase):
    def check(self, fn, part, device):
        def run(fn):
            memory = torch.arange(36.0, device=device).view(2, 3, 6)
            return fn(INPUTS[part](memory), torch.tensor([0, 2], device=device)), memory

        self.assertEqual(run(torch.compile(fn, fullgraph=True)), run(fn))

    @parametrize("part", INPUTS)
    @parametrize("write", WRITES)
    def test_pin_mutating_op_after_a_write(self, device, part, write):
        def fn(t, rows):
            WRITES[write](t, rows)
            bump_(t[:, 1])
            return t + 1

        self.check(fn, part, device)

    def check_as_strided(self, device, write):
        def fn(t, rows):
            before = t.clone()
            WRITES[write](t, rows)
            t.as_strided((2,), (1,), 19).neg_()
            return before @ t

        self.check(fn, "offset", device)

    def test_as_strided_after_index_put(self, device):
        self.check_as_strided(device, "index_put")

    @parametrize("write", ["diagonal", "block"])
    def test_pin_as_strided_after_a_scatter(self, device, write):
        self.check_as_strided(device, write)


instantiate_device_type_tests(TestTracedLayouts, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
