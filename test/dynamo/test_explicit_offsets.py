# Owner(s): ["module: functionalization"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def view_after_a_write(t):
    t.neg_()
    return t.as_strided((2,), (1,), 5) * 2


def view_before_a_write(t):
    view = t.as_strided((2,), (1,), 5)
    t.neg_()
    return view * 2


def view_outside_the_input(t):
    t.neg_()
    return t.as_strided((2,), (1,), 1) * 2


REFUSED = {fn.__name__: fn for fn in (view_before_a_write, view_outside_the_input)}


def observe(fn, device):
    flat = torch.arange(12.0, device=device)
    return fn(flat[4:]), flat


class TestExplicitOffsets(TestCase):
    def test_view_after_a_write(self, device):
        compiled = torch.compile(
            view_after_a_write, backend="aot_eager", fullgraph=True
        )
        self.assertEqual(observe(compiled, device), observe(view_after_a_write, device))

    @parametrize("name", REFUSED)
    def test_runs_eagerly_or_raises(self, device, name):
        fn = REFUSED[name]
        with self.assertRaisesRegex(RuntimeError, "Use slicing in place of"):
            observe(torch.compile(fn, backend="aot_eager", fullgraph=True), device)
        compiled = torch.compile(fn, backend="aot_eager")
        self.assertEqual(observe(compiled, device), observe(fn, device))


instantiate_device_type_tests(TestExplicitOffsets, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
