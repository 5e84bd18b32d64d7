# Owner(s): ["module: inductor"]

import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCUDA,
)
from torch.testing._internal.common_utils import parametrize


ROWS, WIDTH = 48, 40
TOKENS = [3, 0, 3, 47, 3]


def rows(b):
    tokens = torch.tensor(TOKENS, device=b.device)
    return torch.ops.aten.embedding_dense_backward(b[:5], tokens, ROWS, 0, False)


def indexed(total, b):
    tokens = torch.tensor(TOKENS, device=b.device)
    return torch.zeros_like(total).index_put((tokens,), b[:5], accumulate=True)


def batched(a, b):
    return torch.bmm(a.view(2, ROWS // 2, -1), b.expand(2, -1, -1))


def twice(total, a, b):
    total += a @ b
    total += a.sin() @ b


# Each function, and how many of its terms are accumulated.
SUMS = {
    "mm": (lambda total, a, b: total.add_(a @ b), 1),
    "addmm": (lambda total, a, b: total.addmm_(a, b), 1),
    "swapped": (lambda total, a, b: total.copy_(a @ b + total), 1),
    "transposed": (lambda total, a, b: total.add_((b.t() @ a.t()).t()), 1),
    "bmm": (lambda total, a, b: total.add_(batched(a, b).view_as(total)), 1),
    "twice": (twice, 2),
    "several": (lambda total, a, b: total.add_(a @ b + a.sin() @ b + a @ b.cos()), 3),
    "embedding": (lambda total, a, b: total.add_(rows(b)), 1),
    "index": (lambda total, a, b: total.add_(indexed(total, b)), 1),
    "tied": (lambda total, a, b: total.add_(a @ b + rows(b)), 2),
    "pointwise": (lambda total, a, b: total.add_(a @ b + a[:, :1] * b[:1]), 1),
    "then scaled": (lambda total, a, b: total.add_(a @ b).mul_(0.5), 1),
    "then read": (lambda total, a, b: total.add_(a @ b).norm(), 1),
}


def read_meanwhile(total, a, b):
    product = a @ b
    before = total @ b.t()
    total += product
    return before


def product_is_read(total, a, b):
    total += (product := a @ b)
    return product.norm()


OTHERS = {
    "read meanwhile": read_meanwhile,
    "product is read": product_is_read,
    "operand": lambda total, a, b: total.add_(total @ (b.t() @ b)),
    "doubled": lambda total, a, b: total.add_(total + a @ b),
    "broadcast": lambda total, a, b: total.add_(a[:1] @ b),
    "alpha": lambda total, a, b: total.add_(a @ b, alpha=2),
    "beta": lambda total, a, b: total.addmm_(a, b, beta=0.5),
    "overwritten": lambda total, a, b: total.copy_(a @ b),
    "not mutated": lambda total, a, b: total + a @ b,
}


class TestAccumulateInPlace(TestCase):
    def operands(self, device, dtype=torch.float64, depth=32):
        shapes = (ROWS, WIDTH), (ROWS, depth), (depth, WIDTH)
        return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]

    def check(self, fn, args, **options):
        """Returns how many terms were accumulated, and how many totals allocated."""
        twins = [arg.clone() for arg in args]
        counters.clear()
        compiled = torch.compile(fn, fullgraph=True, **options)
        result, (code,) = run_and_get_code(compiled, *args)
        self.assertEqual((result, args), (fn(*twins), twins))
        allocations = code.count(
            f"empty_strided_{args[0].device.type}(({ROWS}, {WIDTH})"
        )
        return counters["inductor"]["accumulate_in_place"], allocations

    @parametrize("name", SUMS)
    def test_sum(self, device, name):
        fn, terms = SUMS[name]
        self.assertEqual(self.check(fn, self.operands(device)), (terms, 0))

    @parametrize("name", ["mm", "transposed", "tied"])
    @parametrize("dynamic", [False, True])
    def test_column_major_total(self, device, name, dynamic):
        total, a, b = self.operands(device)
        fn, terms = SUMS[name]
        if dynamic:
            torch._dynamo.mark_dynamic(a, 1)
            torch._dynamo.mark_dynamic(b, 0)
        self.assertEqual(self.check(fn, [total.t().contiguous().t(), a, b]), (terms, 0))

    def test_all_sizes_dynamic(self, device):
        fn = SUMS["transposed"][0]
        self.assertEqual(self.check(fn, self.operands(device), dynamic=True)[0], 1)

    @parametrize("name", OTHERS)
    def test_pin_other_sums_stay(self, device, name):
        self.assertEqual(self.check(OTHERS[name], self.operands(device))[0], 0)

    def test_returned_sum_is_a_new_tensor(self, device):
        def fn(total, a, b):
            total.copy_(result := total + a @ b)
            return result

        total, a, b = self.operands(device)
        self.assertEqual(self.check(fn, [total, a, b])[0], 1)
        result = torch.compile(fn, fullgraph=True)(total, a, b)
        self.assertNotEqual(result.data_ptr(), total.data_ptr())

    def test_parts_of_one_bucket(self, device):
        def fn(first, second, a, b):
            first += a @ b
            second += batched(a, b).view_as(second)

        _, a, b = self.operands(device)
        bucket = torch.randn(1 + 2 * ROWS * WIDTH, device=device, dtype=a.dtype)
        expected = bucket.clone()
        counters.clear()
        for run, memory in (fn, expected), (torch.compile(fn, fullgraph=True), bucket):
            parts = (x.detach() for x in memory[1:].view(2, ROWS, WIDTH))
            run(*parts, a, b)
        self.assertEqual(bucket, expected)
        self.assertEqual(counters["inductor"]["accumulate_in_place"], 2)

    def test_pin_overlapping_input_sees_the_old_total(self, device):
        def fn(total, alias, a, b):
            product = a @ b
            before = alias @ product.new_ones(ROWS, 2)
            total += product
            return before

        total, a, b = self.operands(device)
        twin = total.clone()
        result = torch.compile(fn, fullgraph=True)(total, total.t(), a, b)
        self.assertEqual((result, total), (fn(twin, twin.t(), a, b), twin))

    def check_precision(self, device, name):
        total, a, b = self.operands(device, torch.bfloat16)
        total *= 100
        fn = SUMS[name][0]
        exact = fn(total.double(), a.double(), b.double())
        eager = fn(total.clone(), a, b)
        counters.clear()
        torch.compile(fn, fullgraph=True)(total, a, b)
        self.assertLessEqual((total - exact).norm(), 1.01 * (eager - exact).norm())
        return counters["inductor"]["accumulate_in_place"]

    def test_lone_matmul_in_16_bits(self, device):
        self.assertEqual(self.check_precision(device, "mm"), 1)

    @parametrize("name", ["several", "embedding"])
    def test_pin_small_terms_in_16_bits_are_summed_first(self, device, name):
        self.assertEqual(self.check_precision(device, name), 0)

    @onlyCUDA
    def test_cast_is_part_of_the_matmul(self, device):
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            self.skipTest("needs cuBLAS on sm80 or later")
        total, a, b = self.operands(device, torch.float32)
        a, b = a.bfloat16(), b.bfloat16()
        expected = total + a.float() @ b.float()
        counters.clear()
        torch.compile(lambda: total.add_((a @ b).float()), fullgraph=True)()
        self.assertEqual(counters["inductor"]["accumulate_in_place"], 1)
        self.assertEqual(total, expected, atol=1e-3, rtol=1e-3)

    @config.patch(accumulate_in_place=False)
    def test_switch(self, device):
        self.assertEqual(self.check(SUMS["mm"][0], self.operands(device))[0], 0)


instantiate_device_type_tests(
    TestAccumulateInPlace, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
