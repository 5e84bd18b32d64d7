# Owner(s): ["module: higher order operators"]

import functools

from control_flow_utils import OPS, point

import torch
import torch.nn.functional as F
from torch._dynamo.test_case import run_tests, TestCase
from torch._higher_order_ops import scan
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def scanned(fn, x):
    def combine(carry, row):
        return (carry := fn(carry * row)), carry.clone()

    return scan(combine, torch.ones_like(x[0]), x)[1]


def looped(fn, x):
    carry = 1
    return torch.stack([carry := fn(carry * row) for row in x])


OPS = OPS | {"scan": (scanned, looped)}


def smooth(x):
    return x.sin().exp()


def derivatives(device, fn, order=2):
    torch.manual_seed(0)
    x = point(device)
    terms = [fn(x * x)]
    for _ in range(order):
        # With another path to x, the engine would not notice a missing one.
        total = (terms[-1].sin() + x).sum()
        terms += torch.autograd.grad(total, x, create_graph=True)
    return terms


class TestSecondDerivative(TestCase):
    def assertLikePython(self, device, name, fn, order):
        op, plain = (functools.partial(wrap, fn) for wrap in OPS[name])
        op = torch.compile(op, backend="eager", fullgraph=True)
        self.assertEqual(*(derivatives(device, f, order) for f in (op, plain)))

    @parametrize("name", [name for name in OPS if name not in ("map", "base_hop")])
    def test_third_derivative(self, device, name):
        self.assertLikePython(device, name, smooth, 3)

    @parametrize("name", ["map", "base_hop"])
    def test_pin_third_derivative(self, device, name):
        self.assertLikePython(device, name, smooth, 3)

    def test_random_numbers_of_scan(self, device):
        self.assertLikePython(device, "scan", lambda x: smooth(F.dropout(x)), 2)

    def test_operand_that_is_computed_from_another(self, device):
        def fn(x, cond=torch.cond):
            return cond(x.sum() > 0, lambda a, b: a * b.sin(), torch.mul, (x, x.exp()))

        plain = functools.partial(fn, cond=lambda pred, fn, other, args: fn(*args))
        self.assertEqual(derivatives(device, fn), derivatives(device, plain))

    def test_traced_derivative_raises_only_if_differentiated(self, device):
        def traced(order):
            def fn(x):
                operands = (x * x,)
                branches = lambda x: (smooth(x),), lambda x: (x.cos(),)
                (y,) = torch.ops.higher_order.cond(x.sum() > 0, *branches, operands)
                for _ in range(order):
                    (y,) = torch.autograd.grad((y + x).sum(), x, create_graph=True)
                return y

            return make_fx(fn, tracing_mode="fake")(x)

        x = point(device)
        (expected,) = torch.autograd.grad((smooth(x * x) + x).sum(), x)
        self.assertEqual(traced(1)(x), expected)
        with self.assertRaisesRegex(NotImplementedError, "cannot be traced"):
            traced(2)


instantiate_device_type_tests(TestSecondDerivative, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
