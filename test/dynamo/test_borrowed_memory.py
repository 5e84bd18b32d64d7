# Owner(s): ["module: aotdispatch"]

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
)
from torch.testing._internal.common_utils import parametrize
from torch.testing._internal.two_tensor import TwoTensor


def read_after_a_write(written, read):
    written += 1
    return read * 2


# Each gives two vectors of length 2 that have different storages.
PAIRS = {
    "disjoint": lambda t: (torch.from_dlpack(t[:2]), torch.from_dlpack(t[2:])),
    "both_borrowed": lambda t: (torch.from_dlpack(t[:2]), torch.from_dlpack(t[1:3])),
    "written_borrowed": lambda t: (torch.from_dlpack(t[1:3]), t[:2]),
    "read_borrowed": lambda t: (t[1:3], torch.from_dlpack(t[:2])),
}


class TestBorrowedMemory(TestCase):
    def check(self, compiled, pair, device):
        expected, actual = (torch.arange(4.0, device=device) for _ in range(2))
        self.assertEqual(compiled(*pair(actual)), read_after_a_write(*pair(expected)))
        self.assertEqual(actual, expected)

    @parametrize("warm", [False, True])
    @parametrize("name", ["both_borrowed", "written_borrowed", "read_borrowed"])
    def test_overlap_runs_eagerly(self, device, name, warm):
        compiled = torch.compile(read_after_a_write, backend="aot_eager")
        if warm:
            self.check(compiled, PAIRS["disjoint"], device)
        self.check(compiled, PAIRS[name], device)

    @onlyCPU
    def test_numpy_inputs(self, device):
        compiled = torch.compile(read_after_a_write, backend="aot_eager")
        self.check(compiled, lambda t: (t.numpy()[:2], t.numpy()[2:]), device)
        self.check(compiled, lambda t: (t.numpy()[:2], t.numpy()[1:3]), device)

    def test_fullgraph_raises_before_it_writes(self, device):
        compiled = torch.compile(
            read_after_a_write, backend="aot_eager", fullgraph=True
        )
        t = torch.zeros(4, device=device)
        with self.assertRaisesRegex(Unsupported, "Convert the array once"):
            compiled(*PAIRS["both_borrowed"](t))
        self.assertEqual(t.tolist(), [0] * 4)
        self.check(compiled, PAIRS["disjoint"], device)

    def test_pin_what_does_not_overlap_a_write_is_compiled(self, device):
        def fn(written, read, again, wrapped):
            return read_after_a_write(written, read), again + wrapped

        def call(fn):
            t = torch.arange(4.0, device=device)
            views = map(torch.from_dlpack, (t[::2], t[1::2], t[1::2]))
            return fn(*views, TwoTensor(t[:2] + 1, t[:2] + 1)), t

        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(fn, backend=counter, fullgraph=True)
        for _ in range(2):
            self.assertEqual(call(compiled), call(fn))
        self.assertEqual(counter.frame_count, 1)


instantiate_device_type_tests(TestBorrowedMemory, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
