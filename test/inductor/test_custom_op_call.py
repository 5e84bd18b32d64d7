# Owner(s): ["module: inductor"]

import sys
import traceback

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


seen = []


def autograd_is_on():
    with torch.enable_grad():
        return (torch.ones((), requires_grad=True) * 2).requires_grad


@torch.library.custom_op("test_op_call::twice", mutates_args=())
def twice(x: torch.Tensor, alias: bool = False) -> torch.Tensor:
    seen.append(autograd_is_on())
    return x if alias else x * 2


twice.register_fake(lambda x, alias=False: torch.empty_like(x))
twice.register_autograd(lambda ctx, grad: (twice(grad), None))


def by_hand(x):
    seen.append(autograd_is_on())
    return x * 3


library = torch.library.Library("test_op_call", "FRAGMENT")
library.define("thrice(Tensor x) -> Tensor")
library.impl("thrice", by_hand, "CPU")
library.impl("thrice", by_hand, "CUDA")
library.impl("thrice", torch.empty_like, "Meta")


def python_callers_of_the_kernel(fn, x):
    """The files of the Python frames on the stack while the kernel of twice() runs."""
    files = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is twice._init_fn.__code__:
            files.extend(f.f_code.co_filename for f, _ in traceback.walk_stack(frame))

    sys.setprofile(note)
    try:
        fn(x)
    finally:
        sys.setprofile(None)
    return files


class TestCustomOpCall(TestCase):
    def test_compiled_graph_skips_the_autograd_kernel(self, device):
        x = torch.randn(4, device=device, requires_grad=True)
        compiled = torch.compile(lambda x: twice(x.sin()), fullgraph=True)
        self.assertEqual(compiled(x), x.sin() * 2)
        self.assertEqual(torch.autograd.grad(compiled(x).sum(), x)[0], x.cos() * 2)
        autograd_kernel = torch._library.autograd.__file__
        self.assertIn(autograd_kernel, python_callers_of_the_kernel(twice, x))
        callers = python_callers_of_the_kernel(compiled, x)
        self.assertIn(__file__, callers)
        self.assertNotIn(autograd_kernel, callers)

    def test_pin_each_body_has_the_state_that_it_has_in_eager(self, device):
        x = torch.randn(4, device=device)
        for fn in (twice, lambda x: torch.ops.test_op_call.thrice(twice(x))):
            compiled = torch.compile(fn, fullgraph=True)
            compiled(x)
            seen.clear()
            fn(x)
            expected = seen.copy()
            seen.clear()
            compiled(x)
            self.assertEqual(seen, expected)
            self.assertTrue(autograd_is_on())

    def test_pin_an_alias_is_still_refused(self, device):
        compiled = torch.compile(lambda x: twice(x + 1, True), fullgraph=True)
        with self.assertRaisesRegex(RuntimeError, "may not alias"):
            compiled(torch.randn(4, device=device))
        self.assertTrue(autograd_is_on())


instantiate_device_type_tests(TestCustomOpCall, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
