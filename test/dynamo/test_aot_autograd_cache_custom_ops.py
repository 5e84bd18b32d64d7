# Owner(s): ["module: dynamo"]

import contextlib
from unittest import mock

import torch
import torch.autograd.forward_ad as fwAD
from torch._dynamo.utils import counters
from torch._functorch import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.test_case import run_tests, TestCase
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.library import _scoped_library
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


@contextlib.contextmanager
def defined(kernel=torch.clone, schema="(Tensor x) -> Tensor", tags=()):
    with _scoped_library("aot_cache", "FRAGMENT") as lib:
        lib.define("op" + schema, tags=tags)
        if kernel is not None:
            lib.impl("op", kernel, "CompositeExplicitAutograd")
        yield lib


def op(x):
    return torch.ops.aot_cache.op(x)


def with_gradient(fn, x):
    x = x.detach().requires_grad_()
    result = fn(x)
    return result, *torch.autograd.grad(result, x, torch.ones_like(result))


class TestCustomOpsInAOTCache(TestCase):
    def setUp(self):
        super().setUp()
        # Building C++ kernels would take most of the time.
        patch = torch._inductor.config.patch(fallback_by_default=True)
        self._inductor_test_stack.enter_context(patch)

    def outcome(self, device, fn=op, run=lambda fn, x: fn(x), **options):
        """Compares with eager, and says what the cache did."""
        torch._dynamo.reset()
        counters.clear()
        x = torch.arange(4.0, device=device)
        compiled = torch.compile(fn, fullgraph=True, **options)
        self.assertEqual(run(compiled, x), run(fn, x))
        counts = counters["aot_autograd"]
        (kind,) = (
            k for k in ("hit", "miss", "bypass") if counts[f"autograd_cache_{k}"]
        )
        return kind

    @parametrize("how", ["plain", "dynamic", "checkpoint"])
    def test_backward_formula(self, device, how):
        def fn(x):
            return (
                checkpoint(op, x, use_reentrant=False) if how == "checkpoint" else op(x)
            )

        def outcome(scale):
            with defined() as lib:
                torch.library.register_autograd(
                    "aot_cache::op", lambda ctx, grad: grad * scale, lib=lib
                )
                return self.outcome(device, fn, with_gradient, dynamic=how == "dynamic")

        self.assertEqual(
            list(map(outcome, (2, 2, 3, 2))), ["miss", "hit", "miss", "hit"]
        )

    def test_constant_of_a_formula(self, device):
        def outcome(last):
            def backward(ctx, grad):
                return grad * torch.tensor([1.0, 1.0, 1.0, last], device=device)

            with defined() as lib:
                torch.library.register_autograd("aot_cache::op", backward, lib=lib)
                return self.outcome(device, op, with_gradient)

        self.assertEqual(list(map(outcome, (2.0, 3.0, 3.0))), ["miss", "miss", "hit"])

    def test_jvp(self, device):
        def fn(x):
            return fwAD.unpack_dual(op(fwAD.make_dual(x, x + 1))).tangent

        def outcome(scale):
            with defined() as lib, fwAD.dual_level():
                torch.library.register_jvp(
                    "aot_cache::op", lambda ctx, tangent: tangent * scale, lib=lib
                )
                return self.outcome(device, fn)

        self.assertEqual(list(map(outcome, (2, 3, 3))), ["miss", "miss", "hit"])

    @parametrize("kind", ["composite", "autograd", "rule", "decomposition"])
    def test_traced_kernel(self, device, kind):
        def outcome(scale):
            def kernel(x):
                return x * scale

            def rule(mode, func, types, args, kwargs):
                with mode:
                    return kernel(*args)

            with contextlib.ExitStack() as stack:
                lib = stack.enter_context(
                    defined(None if kind == "composite" else kernel)
                )
                target = torch.ops.aot_cache.op.default
                if kind == "composite":
                    lib.impl("op", kernel, "CompositeImplicitAutograd")
                elif kind == "autograd":
                    lib.impl("op", kernel, "Autograd")
                elif kind == "rule":  # which is how triton_op has its body traced
                    torch.library.register_torch_dispatch(
                        target, FunctionalTensorMode, rule, lib=lib
                    )
                else:
                    table = select_decomp_table()
                    stack.enter_context(mock.patch.dict(table, {target: kernel}))
                return self.outcome(device)

        self.assertEqual(list(map(outcome, (2, 3, 3))), ["miss", "miss", "hit"])

    def test_folded_kernel(self, device):
        for scale in (2, 3):
            with defined(lambda x, scale=scale: x * scale, tags=torch.Tag.pointwise):
                outcome = self.outcome(device, lambda x: x + op(torch.ones_like(x)))
                self.assertEqual(outcome, "bypass")

    @parametrize("case", ["builtin", "no_grad", "no_input_needs_grad"])
    def test_pin_hit_without_tracing(self, device, case):
        def outcome():
            if case == "builtin":
                return self.outcome(device, lambda x: x * 2, with_gradient)
            with torch.set_grad_enabled(case != "no_grad"):
                return self.outcome(
                    device, op, lambda fn, x: fn(x.requires_grad_(case == "no_grad"))
                )

        with defined() as lib:
            torch.library.register_autograd("aot_cache::op", lambda ctx, g: g, lib=lib)
            self.assertEqual(outcome(), "miss")
            with mock.patch.object(aot_autograd, "create_aot_state", None):
                self.assertEqual(outcome(), "hit")


instantiate_device_type_tests(
    TestCustomOpsInAOTCache, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
