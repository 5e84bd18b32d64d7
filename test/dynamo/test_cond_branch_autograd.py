# Owner(s): ["module: higher order operators"]

from reexport_utils import module_of

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._higher_order_ops.switch import switch
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestBranchAutograd(TestCase):
    @parametrize("op", ["cond", "switch"])
    def test_other_branch_is_not_checked(self, device, op):
        def forward(self, x, flag, count):
            n = count.item()

            def few(t):
                torch._check(n <= 2)
                return t * n

            if op == "cond":
                return torch.cond(flag, few, torch.sin, (x,))
            return switch(flag.long(), (torch.sin, few), (x,))

        def gradient(flag, count):
            leaf = x.clone().requires_grad_()
            y = module(leaf, torch.tensor(flag, device=device), torch.tensor(count))
            return torch.autograd.grad(y.sum(), leaf)[0]

        x = torch.arange(3.0, device=device)
        args = x, torch.tensor(True, device=device), torch.tensor(1)
        module = export(module_of(forward), args).module()
        self.assertEqual(gradient(True, 2), torch.full_like(x, 2))
        self.assertEqual(gradient(False, 7), x.cos())
        with self.assertRaisesRegex(RuntimeError, "Runtime assertion"):
            gradient(True, 7)


instantiate_device_type_tests(TestBranchAutograd, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
