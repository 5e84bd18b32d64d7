# Owner(s): ["module: inductor"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestSymStorageOffset(TestCase):
    def test_offset_of_a_view(self, device):
        def fn(t):
            return t + t[1:].storage_offset()

        compiled = torch.compile(fn, fullgraph=True, dynamic=True)
        for n in (4, 5):
            t = torch.zeros(3, n, n, device=device)[2]
            self.assertEqual(compiled(t), fn(t))


instantiate_device_type_tests(TestSymStorageOffset, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
