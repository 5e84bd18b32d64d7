# Owner(s): ["module: inductor"]

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


ROWS, WIDTH = 50, 8


def rows(grad, tokens):
    return torch.ops.aten.embedding_dense_backward(grad, tokens, ROWS, 0, False)


class TestAccumulateIntoAddend(TestCase):
    def check(self, device, fn, addend, rewrites, dtype=torch.float32):
        tokens = torch.tensor([3, 0, 3, 49, 3], device=device)
        grad = torch.randint(-9, 9, (5, WIDTH), device=device, dtype=dtype)
        args = addend, grad, tokens
        before = addend.clone()
        counters.clear()
        result, (code,) = run_and_get_code(torch.compile(fn, fullgraph=True), *args)
        self.assertEqual(result, fn(*args), exact_stride=True)
        self.assertEqual(addend, before)
        self.assertEqual(counters["inductor"]["accumulate_into_addend"], rewrites)
        return code

    @parametrize("swapped", [False, True])
    def test_one_buffer_of_the_table(self, device, swapped):
        def fn(addend, *args):
            return rows(*args) + addend if swapped else addend + rows(*args)

        code = self.check(device, fn, torch.randn(ROWS, WIDTH, device=device), 1)
        self.assertEqual(code.count(f"empty_strided_{device[:4]}(({ROWS}, "), 1)

    @torch._inductor.config.patch(accumulate_into_addend=False)
    def test_switch(self, device):
        addend = torch.randn(ROWS, WIDTH, device=device)
        self.check(device, lambda a, *args: rows(*args) + a, addend, 0)

    def test_transposed_addend(self, device):
        addend = torch.randn(WIDTH, ROWS, device=device).t()
        self.check(device, lambda a, *args: rows(*args) + a, addend, 1)

    def test_tied_weight(self, device):
        def loss(weight, tokens):
            return F.linear(F.embedding(tokens, weight).tanh(), weight).sin().sum()

        weight = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
        tokens = torch.tensor([[3, 7, 3]], device=device)
        counters.clear()
        actual = torch.autograd.grad(torch.compile(loss)(weight, tokens), weight)
        expected = torch.autograd.grad(loss(weight, tokens), weight)
        self.assertEqual(actual, expected, atol=1e-4, rtol=1e-4)
        self.assertEqual(counters["inductor"]["accumulate_into_addend"], 1)

    @parametrize("case", ["broadcast", "alpha", "promoted", "used twice", "bfloat16"])
    def test_pin_other_sums_stay(self, device, case):
        def fn(addend, *args):
            grad = rows(*args)
            total = torch.add(addend, grad, alpha=2 if case == "alpha" else 1)
            return (total, grad) if case == "used twice" else total

        dtype = torch.bfloat16 if case == "bfloat16" else torch.float32
        addend = torch.randn(ROWS, WIDTH, device=device, dtype=dtype)
        addend = {"broadcast": addend[0], "promoted": addend.double()}.get(case, addend)
        self.check(device, fn, addend, 0, dtype)


instantiate_device_type_tests(
    TestAccumulateIntoAddend, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
