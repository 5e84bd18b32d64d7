# Owner(s): ["module: inductor"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("dtype_view_clones::bump_", mutates_args=["t"])
def bump_(t: torch.Tensor) -> None:
    t.add_(1)


def write_to_a_copy(bits):
    bump_(floats := bits.view(torch.float32).clone())
    return floats * 2


def copy_between_writes(bits):
    bump_(floats := bits.view(torch.float32))
    between = floats.clone()
    floats.neg_()
    return between


PROGRAMS = {fn.__name__: fn for fn in (write_to_a_copy, copy_between_writes)}


class TestDtypeViewClones(TestCase):
    @parametrize("name", PROGRAMS)
    def test_clone_is_kept(self, device, name):
        def run(fn):
            bits = torch.ones(4, device=device).view(torch.int32).clone()
            return fn(bits), bits

        compiled = torch.compile(PROGRAMS[name], fullgraph=True)
        self.assertEqual(run(compiled), run(PROGRAMS[name]), atol=0, rtol=0)

    def test_pin_a_plain_write_makes_no_copy(self, device):
        bits = torch.zeros(4, device=device, dtype=torch.int32)
        compiled = torch.compile(lambda t: bump_(t.view(torch.float32)))
        _, (code,) = run_and_get_code(compiled, bits)
        self.assertEqual(bits.view(torch.float32), torch.ones(4, device=device))
        self.assertNotRegex(code, r"= empty_strided")


instantiate_device_type_tests(TestDtypeViewClones, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
