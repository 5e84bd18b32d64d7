# Owner(s): ["module: custom-operators"]

import contextlib
import warnings

from custom_op_formula_utils import FormulaTestCase

import torch
from torch._dynamo.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def triple(x):
    x.data.mul_(3)


def maybe_compile(fn, compiled):
    return torch.compile(fn, backend="aot_eager", fullgraph=True) if compiled else fn


class TestUnseenWrites(FormulaTestCase):
    @contextlib.contextmanager
    def assertWarnsAbout(self, *arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        ours = [w for w in caught if "does not see the write" in str(w.message)]
        self.assertEqual(len(ours), len(arguments))
        for warning, argument in zip(ours, arguments):
            self.assertIs(warning.category, UserWarning)
            pattern = (
                rf"{self.library.ns}\.op\.default writes to its argument '{argument}'"
            )
            self.assertRegex(str(warning.message), pattern)

    @parametrize("compiled", [False, True])
    def test_warns_once_and_still_writes(self, device, compiled):
        op = self.define("op(Tensor(a!) x) -> ()", triple)

        def fn(x):
            hidden = x + 0
            op(hidden)
            op(hidden[1:])
            return hidden

        x = torch.ones(2, device=device, requires_grad=True)
        with self.assertWarnsAbout("x"):
            results = [maybe_compile(fn, compiled)(x).tolist() for _ in range(2)]
        self.assertEqual(results, [[3, 9]] * 2)

    def test_names_each_written_argument(self, device):
        op = self.define(
            "op(Tensor a, Tensor(b!)?[] b, Tensor(c!)? c=None) -> ()",
            lambda *args: None,
        )
        plain = torch.ones(2, device=device)
        tracked = plain.clone().requires_grad_()
        with self.assertWarnsAbout():
            op(tracked, [None, plain])
        with self.assertWarnsAbout("c"):
            op(plain, [], c=tracked)
        with self.assertWarnsAbout("b"):
            op(plain, [None, tracked, tracked], tracked)

    def test_inplace_op_warns_only_without_a_formula(self, device):
        op = self.define(
            "op(Tensor(a!) x) -> Tensor(a!)",
            lambda x: x.mul_(3),
            tags=(torch.Tag.inplace,),
        )
        x = torch.ones(2, device=device, requires_grad=True)
        with warnings.catch_warnings(action="error"):
            with self.assertRaisesRegex(UserWarning, "give it a formula"):
                op(x + 0)
            self.register_autograd(op, lambda ctx, grad: grad * 3)
            op(x + 0).sum().backward()
        self.assertEqual(x.grad.tolist(), [3, 3])

    @parametrize("mode", ["grad", "jacfwd"])
    def test_under_a_transform(self, device, mode):
        op = self.define("op(Tensor(a!) x) -> ()", lambda x: None)

        def fn(x):
            hidden = x + 0
            op(hidden)
            return hidden.sum()

        with self.assertWarnsAbout("x"):
            getattr(torch.func, mode)(fn)(torch.ones(2, device=device))

    @parametrize("compiled", [False, True])
    def test_pin_quiet_outside_autograd(self, device, compiled):
        op = self.define("op(Tensor(a!) x) -> ()", triple)

        class Recorded(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y = x.clone()
                op(y)
                return y

            @staticmethod
            def backward(ctx, grad):
                grad = grad.clone()
                op(grad)
                return grad

        def fn(x):
            hidden = x + 0
            op(torch.ones_like(x))
            op(hidden.detach())
            with torch.no_grad():
                op(hidden)
            return Recorded.apply(hidden)

        x = torch.ones(2, device=device, requires_grad=True)
        with self.assertWarnsAbout():
            y = maybe_compile(fn, compiled)(x)
            y.sum().backward()
        self.assertEqual((y.tolist(), x.grad.tolist()), ([27, 27], [3, 3]))


instantiate_device_type_tests(TestUnseenWrites, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
