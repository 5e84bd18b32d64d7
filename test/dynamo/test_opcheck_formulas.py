# Owner(s): ["module: custom-operators"]

from custom_op_formula_utils import (
    APIS,
    cube,
    cube_derivative,
    FormulaTestCase,
    opaque,
    save_tensors,
)

import torch
from torch._dynamo.test_case import run_tests
from torch.library import opcheck, register_jvp
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def sample(device, dtype=torch.float32):
    return torch.linspace(-1, 2, 6, device=device).view(3, 2).to(dtype).requires_grad_()


class TestOpcheckFormulas(FormulaTestCase):
    def failures(self, op, *args, **kwargs):
        results = opcheck(op, args, kwargs, raise_exception=False)
        return {name: str(e) for name, e in results.items() if e != "SUCCESS"}

    def define_cube_(self, api):
        def kernel(x):
            x.detach().pow_(3)
            return x

        schema, tags = "cube_(Tensor(a!) x) -> Tensor(a!)", (torch.Tag.inplace,)
        op = self.define(schema, kernel, api, tags)
        self.register_autograd(op, cube_derivative, save_tensors)
        return op

    @parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
    def test_pin_right_formulas_pass(self, device, dtype):
        op = self.define("op(Tensor x, Tensor i) -> Tensor", opaque(lambda x, i: x**3))
        self.register_autograd(
            op,
            lambda ctx, g: (cube_derivative(ctx, g.conj()).conj(), None),
            save_tensors,
        )
        register_jvp(op, lambda ctx, t, _: cube_derivative(ctx, t))
        index = torch.arange(2, device=device)
        self.assertEqual(self.failures(op, sample(device, dtype), index), {})

    @parametrize("api", APIS)
    def test_inplace_op_takes_a_leaf(self, device, api):
        op, x = self.define_cube_(api), sample(device)
        self.assertEqual(self.failures(op, x), {})
        register_jvp(op, cube_derivative, lib=self.library)
        self.assertEqual(self.failures(op, x=x), {})
        self.assertEqual(x, sample(device))

    @parametrize("inplace", [False, True])
    def test_formulas_that_disagree(self, device, inplace):
        op = self.define_cube_("custom_op") if inplace else self.define_cube()
        register_jvp(op, lambda ctx, t: 1.01 * cube_derivative(ctx, t))
        failures = self.failures(op, sample(device))
        self.assertEqual(list(failures), ["test_autograd_registration"])
        self.assertRegex(failures["test_autograd_registration"], "cube.*disagree")

    def test_jvp_that_does_not_trace(self, device):
        def jvp(ctx, t):
            return cube_derivative(ctx, t.new_tensor(t.numpy(force=True)))

        op = self.define("op(Tensor x) -> Tensor", opaque(cube))
        register_jvp(op, jvp, setup_context=save_tensors)
        failures = self.failures(op, sample(device).detach())
        self.assertEqual(list(failures), ["test_aot_dispatch_dynamic"])


instantiate_device_type_tests(TestOpcheckFormulas, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
