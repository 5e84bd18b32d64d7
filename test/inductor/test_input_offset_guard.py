# Owner(s): ["module: inductor"]


import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("input_offset_guard::bump_", mutates_args=["t"])
def bump_(t: torch.Tensor) -> None:
    t.add_(1)


def read(t):
    return t.as_strided((2,), (1,), 5) * 2


def write(t):
    torch.as_strided(t, (2,), (1,), storage_offset=5).neg_()
    return t * 2


def custom_write(t):
    bump_(t.as_strided((2,), (1,), 5))
    return t * 2


PROGRAMS = {fn.__name__: fn for fn in (read, write, custom_write)}


class TestInputOffsetGuard(TestCase):
    def check(self, fn, device):
        def run(fn):
            flat = torch.arange(12.0, device=device)
            return [fn(flat[start : start + 8]) for start in (4, 0, 4)], flat

        self.assertEqual(run(torch.compile(fn, fullgraph=True)), run(fn))

    @parametrize("name", PROGRAMS)
    def test_input_at_another_offset(self, device, name):
        self.check(PROGRAMS[name], device)
        self.assertEqual(counters["stats"]["unique_graphs"], 2)

    def test_pin_no_guard_without_an_explicit_offset(self, device):
        self.check(lambda t: t.as_strided((2,), (2,)) * 2, device)
        self.assertEqual(counters["stats"]["unique_graphs"], 1)


instantiate_device_type_tests(TestInputOffsetGuard, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
