# Owner(s): ["module: meta tensors"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


OPS = {
    "slice_scatter": lambda t: t.slice_scatter(t[:1], 0, 0, 1),
    "select_scatter": lambda t: t.select_scatter(t[0], 0, 1),
    "diagonal_scatter": lambda t: t.diagonal_scatter(t[0]),
    "copy": lambda t: torch.ops.aten.copy(t, t),
}


class TestFakeCacheOffsets(TestCase):
    @parametrize("op", OPS)
    def test_second_call_has_the_offset_of_eager(self, device, op):
        def offset():
            return OPS[op](torch.ones(4, 6, device=device)[1:, 3:]).storage_offset()

        expected = offset()
        with FakeTensorMode():
            self.assertEqual([offset(), offset()], [expected, expected])


instantiate_device_type_tests(TestFakeCacheOffsets, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
