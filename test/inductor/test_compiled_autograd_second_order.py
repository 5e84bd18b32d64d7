# Owner(s): ["module: compiled autograd"]

import gc
import weakref

from compiled_autograd_utils import CompiledAutogradTestCase, leaf

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.autograd.function import once_differentiable
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        Square.calls += 1
        return 2 * grad * ctx.saved_tensors[0]


class TestSecondOrder(CompiledAutogradTestCase):
    def tearDown(self):
        self.assertEqual(counters["aot_autograd"]["double_backward_eager"], 0)
        super().tearDown()

    def train(self, device, order, sizes=(5, 5), wrap=lambda model: model):
        def job(context):
            layers = nn.Linear(2, 4), nn.SiLU(), nn.Dropout(), nn.Linear(4, 1)
            model = nn.Sequential(*layers).to(device, torch.double)
            forward = wrap(model)
            for rows in sizes:
                x = torch.rand(rows, 2, device=device).double().requires_grad_()
                with context:
                    terms = [forward(x)]
                    for _ in range(order):
                        terms.append(derivative(terms[-1], x))
                    sum(term.square().mean() for term in terms[1:]).backward()
            return [p.grad for p in model.parameters()]

        return job

    @parametrize("order", [1, 2, 3])
    def test_derivative_in_the_loss(self, device, order):
        self.assertSameAsEager(self.train(device, order), fullgraph=True)

    def test_refusal_names_its_cause(self, device):
        x = torch.ones(2, device=device, requires_grad=True)
        y = torch.compile(torch.exp, backend="aot_eager")(x * 1)
        with torch.compiler.compiled_autograd(torch.compile(backend="aot_eager")):
            slope = derivative(y, x)
            with self.assertRaisesRegex(RuntimeError, "config.double_backward = True"):
                slope.sum().backward()

    def test_inductor_and_varying_sizes(self, device):
        self.assertSameAsEager(self.train(device, 1, (3, 5, 6)), None)

    def test_compiled_forward(self, device):
        compiler = torch.compile(backend="aot_eager")
        self.assertSameAsEager(self.train(device, 2, wrap=compiler))

    def test_graph_that_was_captured_without_create_graph(self, device):
        fn = torch.compile(lambda x: x.exp().sin(), backend="aot_eager")

        def job(context):
            x = leaf(device, 1, 2)
            with context:
                torch.autograd.grad(fn(x).sum(), x)
                return derivative(derivative(fn(x), x), x)

        self.assertSameAsEager(job)

    def test_backward_makes_a_differentiable_grad(self, device):
        def job(context):
            x = leaf(device, 1, 2)
            with context, self.assertWarnsOnceRegex(UserWarning, ".*reference cycle"):
                for _ in range(2):
                    x.sin().sum().backward(create_graph=True)
                bend, x.grad = derivative(x.grad, x), None
            return bend

        self.assertSameAsEager(job)

    def test_python_runs_as_often_as_in_eager(self, device):
        def job(context):
            x, seen, Square.calls = leaf(device, 1, 2), [], 0
            y = x.sin()
            y.register_hook(lambda grad: seen.append(grad.detach().clone()))
            with context:
                derivative(derivative(Square.apply(y).exp(), x), x).sum().backward()
            return x.grad, seen, Square.calls

        self.assertSameAsEager(job)

    def test_gradient_that_is_not_used_stays_out(self, device):
        def job(context):
            a, b = leaf(device, 1, 2), leaf(device, 0, 0)
            with context:
                loss = (a.sin() + b.sqrt()).sum()
                torch.autograd.grad(loss, (a, b), create_graph=True)[0].sum().backward()
            return a.grad, b.grad

        self.assertSameAsEager(job)

    def test_memory_is_freed_by_the_last_backward(self, device):
        x = leaf(device, 1, 2)
        with torch.compiler.compiled_autograd(torch.compile(backend="aot_eager")):
            ref = weakref.ref(y := x.exp())
            loss = derivative(y.sin(), x).sum()
            del y
            loss.backward()
        gc.collect()
        self.assertIsNone(ref())
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    @parametrize("name", ["op", "function"])
    def test_pin_no_second_derivative_raises_as_in_eager(self, device, name):
        class Once(Square):
            backward = staticmethod(once_differentiable(lambda ctx, grad: grad))

        x = leaf(device, 1, 2)
        y = F.hardsigmoid(x) if name == "op" else Once.apply(x)
        with torch.compiler.compiled_autograd(torch.compile(backend="aot_eager")):
            slope = derivative(y.sin(), x)
            with self.assertRaisesRegex(RuntimeError, "not implemented|twice"):
                slope.sum().backward()


instantiate_device_type_tests(TestSecondOrder, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
