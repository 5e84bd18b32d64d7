# Owner(s): ["module: aotdispatch"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop


class TestDoubleBackwardEdges(TestCase):
    def test_term_is_not_dropped_beside_another_path(self):
        x = torch.ones(3, requires_grad=True)
        y = aot_function(lambda x: (x + 1).exp().sin(), nop)(x * 2)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        with self.assertRaisesRegex(RuntimeError, "does not currently support double"):
            torch.autograd.grad((slope + x).sum(), x)


if __name__ == "__main__":
    run_tests()
