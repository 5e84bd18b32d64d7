# Owner(s): ["module: custom-operators"]

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.test_case import run_tests, TestCase
from torch.library import _scoped_library, opcheck, register_accumulate
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.testing._internal.optests import OpCheckError


calls = []


@torch.library.custom_op("accumulating::product", mutates_args=())
def product(a: Tensor, b: Tensor, scale: float = 2.0, *, total: int = 1) -> Tensor:
    calls.append("plain")
    return a @ b * scale * total


product.register_fake(lambda a, b, *args, **kwargs: a.new_empty(len(a), b.shape[1]))


def add_product(out, a, b, scale, *, total):
    calls.append("in place")
    if not (out.is_contiguous() and a.t().is_contiguous()):
        raise AssertionError("The strides are not those of eager")
    return out.addmm_(a, b, alpha=scale * total)


# Each function, and the kernels that it calls.
SUMS = {
    "into an input": (lambda t, a, b: t.add_(product(a, b)), ["in place"]),
    "arguments": (lambda t, a, b: t.add_(product(a, b, 3.0, total=2)), ["in place"]),
    "computed operand": (lambda t, a, b: t.add_(product(a.sin(), b)), ["in place"]),
    "beside a matmul": (lambda t, a, b: t.add_(a @ b + product(a, b)), ["in place"]),
    "input is kept": (lambda t, a, b: t + product(a, b), ["in place"]),
    "intermediate": (lambda t, a, b: product(a, b) + t.sin(), ["in place"]),
    "addend is read": (lambda t, a, b: (s := t.sin(), s + product(a, b)), ["in place"]),
    "addend is an operand": (lambda t, a, b: t + product(a, t), ["in place"]),
    "chain": (
        lambda t, a, b: product(a, b) + product(a, t) + product(a, t, 3.0),
        ["plain", "in place", "in place"],
    ),
    "result is read": (lambda t, a, b: (p := product(a, b), t.add_(p)), ["plain"]),
    "other strides": (lambda t, a, b: t.add_(product(a, b).t()), ["plain"]),
    "other dtype": (lambda t, a, b: t.double() + product(a, b), ["plain"]),
    "broadcast": (lambda t, a, b: t[0] + product(a, b), ["plain"]),
}


class TestRegisterAccumulate(TestCase):
    def operands(self, device):
        total, a, b = (torch.randn(6, 6, device=device) for _ in range(3))
        return total, a.t(), b

    def define(self, lib, schema="(Tensor x) -> Tensor", tags=()):
        lib.define(f"double{schema}", tags=tags)
        lib.impl("double", lambda x: x * 2, "CompositeExplicitAutograd")
        return torch.ops.scoped_accumulating.double.default

    @parametrize("name", SUMS)
    def test_sum(self, device, name):
        product.register_accumulate(add_product)
        fn, kernels = SUMS[name]
        args = self.operands(device)
        twins = [arg.clone() for arg in args]
        expected = fn(*twins)
        calls.clear()
        actual = torch.compile(fn, fullgraph=True)(*args)
        self.assertEqual((actual, args), (expected, tuple(twins)))
        self.assertEqual(calls, kernels)

    def test_flexible_layout_takes_any_total(self, device):
        with _scoped_library("scoped_accumulating", "FRAGMENT") as lib:
            op = self.define(lib, tags=[torch.Tag.flexible_layout])
            register_accumulate(op, lambda total, x: total.add_(x, alpha=2), lib=lib)
            total, _, x = self.operands(device)
            expected = total + 2 * x.t()
            counters.clear()
            torch.compile(lambda: total.add_(op(x).t()), fullgraph=True)()
            self.assertEqual(total, expected)
            self.assertEqual(counters["inductor"]["accumulate_in_place"], 1)

    @config.patch(fx_graph_cache=True)
    @torch._functorch.config.patch(enable_autograd_cache=True)
    def test_cache_key(self, device):
        def kernel(total, x):
            calls.append("in place")
            total.add_(x, alpha=2)

        def run(op):
            torch._dynamo.reset()
            calls.clear()
            total, x = torch.ones(2, 4, device=device).unbind()
            total = total.clone()
            torch.compile(lambda total, x: total.add_(op(x)), fullgraph=True)(total, x)
            self.assertEqual(total, 3 * x)
            return calls

        with _scoped_library("scoped_accumulating", "FRAGMENT") as lib:
            op = self.define(lib)
            self.assertEqual(run(op), [])
            with _scoped_library("scoped_accumulating", "FRAGMENT") as inner:
                register_accumulate("scoped_accumulating::double", lib=inner)(kernel)
                self.assertEqual(run(op), ["in place"])
            self.assertEqual(run(op), [])

    @parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64])
    @parametrize("fault", [None, "overwrites", "forgets", "mutates"])
    def test_opcheck(self, device, dtype, fault):
        kernel = {
            None: lambda total, x: total.add_(x, alpha=2),
            "overwrites": lambda total, x: total.copy_(2 * x),
            "forgets": lambda total, x: total + 2 * x,
            "mutates": lambda total, x: total.add_(x.mul_(2)),
        }[fault]
        x = torch.tensor([3, -1, 0], device=device).to(dtype)
        with _scoped_library("scoped_accumulating", "FRAGMENT") as lib:
            op = self.define(lib)
            register_accumulate(op, kernel, lib=lib)
            if fault is None:
                self.assertEqual(set(opcheck(op, (x,)).values()), {"SUCCESS"})
            else:
                with self.assertRaisesRegex(OpCheckError, "register_accumulate"):
                    opcheck(op, (x,))

    def test_errors(self, device):
        for schema, tags, text in (
            ("(Tensor x) -> (Tensor, Tensor)", (), "returns one new Tensor"),
            ("(Tensor(a!) x) -> Tensor", (), "mutates nothing"),
            ("(Tensor(a) x) -> Tensor(a)", (), "returns one new Tensor"),
            ("(Tensor x) -> Tensor", [torch.Tag.nondeterministic_seeded], "random"),
        ):
            with _scoped_library("scoped_accumulating", "FRAGMENT") as lib:
                op = self.define(lib, schema, tags)
                with self.assertRaisesRegex(ValueError, text):
                    register_accumulate(op, print, lib=lib)
        with _scoped_library("scoped_accumulating", "FRAGMENT") as lib:
            op = self.define(lib)
            register_accumulate(op, print, lib=lib)
            with self.assertRaisesRegex(RuntimeError, "already has"):
                register_accumulate(op, print, lib=lib)


instantiate_device_type_tests(
    TestRegisterAccumulate, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
