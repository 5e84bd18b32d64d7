# Owner(s): ["module: higher order operators"]

import functools

from control_flow_utils import OPS, point

import torch
import torch.nn.functional as F
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def dropped(x):
    return F.dropout(x).sin()


def step(device, fn):
    torch.manual_seed(0)
    x = point(device)
    y = fn(x)
    y.sum().backward()
    return y, x.grad, torch.rand(1, device=device)


class TestRandomControlFlow(TestCase):
    def compiled(self, fn, backend="aot_eager"):
        return torch.compile(fn, backend=backend, fullgraph=True)

    @parametrize("name", OPS)
    def test_eager_backward_has_the_numbers_of_the_forward(self, device, name):
        op, plain = (functools.partial(fn, dropped) for fn in OPS[name])
        self.assertEqual(step(device, self.compiled(op, "eager")), step(device, plain))

    def test_autocast_and_an_operand_that_is_not_used(self, device):
        def run(cond):
            torch.manual_seed(0)
            x, w = (torch.rand(4, 4, device=device, requires_grad=True) for _ in "xw")
            c = torch.rand(4, 4, device=device)
            with torch.autocast(torch.device(device).type, torch.bfloat16):
                y = cond(x.sum() > 0, lambda: F.dropout(x @ c), lambda: w @ w)
            return y, torch.autograd.grad(y.sum(), (x, w), materialize_grads=True)

        self.assertEqual(run(torch.cond), run(lambda pred, fn, other: fn()))

    def assertBackwardRaises(self, device, name, backend):
        y = self.compiled(lambda x: OPS[name][0](dropped, x), backend)(point(device))
        with self.assertRaisesRegex(RuntimeError, "cannot draw again"):
            y.sum().backward()

    @parametrize("name", OPS)
    def test_compiled_backward_raises(self, device, name):
        self.assertBackwardRaises(device, name, "aot_eager")

    def test_inductor_backward_raises(self, device):
        self.assertBackwardRaises(device, "cond", "inductor")

    def test_outside_the_graph(self, device):
        op, plain = (functools.partial(fn, dropped) for fn in OPS["cond"])
        outside = torch.compiler.disable(op)
        compiled = torch.compile(lambda x: outside(x * 2), backend="aot_eager")
        self.assertEqual(step(device, compiled), step(device, lambda x: plain(x * 2)))

    @parametrize("case", ["noise", "attention", "not_taken"])
    def test_pin_gradient_that_depends_on_no_draw(self, device, case):
        def attention(x):
            x = x[None, None]
            return F.scaled_dot_product_attention(x, x, x)[0, 0].clone()

        def noise(x):
            return x.sin() + torch.rand_like(x)

        taken = {"noise": noise, "attention": attention, "not_taken": torch.sin}[case]
        fn = self.compiled(lambda x: torch.cond(x.sum() > 0, taken, dropped, (x,)))
        self.assertEqual(step(device, fn)[1], step(device, taken)[1])


instantiate_device_type_tests(
    TestRandomControlFlow, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
