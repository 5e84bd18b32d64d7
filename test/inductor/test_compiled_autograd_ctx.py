# Owner(s): ["module: compiled autograd"]

import contextlib

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


COMPILERS = {
    "fullgraph": lambda gm: torch.compile(gm, backend="aot_eager", fullgraph=True),
    "partial": lambda gm: torch.compile(gm, backend="aot_eager"),
    "no_dynamo": lambda gm: gm,
}

every_kind = parametrize("kind", ["custom_op", "function"])


class TestBackwardContext(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def identity(self, kind, backward, setup):
        """A copy, whose ctx is filled by setup(ctx, x) and given to backward."""
        if kind == "function":

            class Identity(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    setup(ctx, x)
                    return x.clone()

            Identity.backward = staticmethod(backward)
            return Identity.apply

        @torch.library.custom_op("ctx_test::identity", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        op.register_fake(torch.empty_like)
        op.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: setup(ctx, *inputs)
        )
        return op

    def check(self, device, op, compiler, backwards=3):
        """Compares each gradient, and what is then on ctx, with eager's."""

        def run(context):
            x = torch.arange(1.0, 4.0, device=device, requires_grad=True)
            y, history = op(x), []
            for _ in range(backwards):
                with context():
                    y.sum().backward(retain_graph=True)
                state = {k: v for k, v in vars(y.grad_fn).items() if k[0] != "_"}
                history.append((x.grad.clone(), state))
            return history

        expected = run(contextlib.nullcontext)
        actual = run(lambda: compiled_autograd._enable(COMPILERS[compiler]))
        self.assertEqual(actual, expected)
        self.assertGreater(counters["compiled_autograd"]["captures"], 0)

    @every_kind
    @parametrize("compiler", COMPILERS)
    def test_write_reaches_the_next_backward(self, device, kind, compiler):
        def setup(ctx, x):
            ctx.calls, ctx.total = 0, torch.zeros_like(x)

        def backward(ctx, grad):
            ctx.calls += 1
            ctx.total = ctx.total + grad
            return ctx.total * ctx.calls

        self.check(device, self.identity(kind, backward, setup), compiler)

    @every_kind
    @parametrize("compiler", COMPILERS)
    def test_new_attribute(self, device, kind, compiler):
        def backward(ctx, grad):
            if not hasattr(ctx, "first"):
                ctx.first = grad * 2
                return grad
            return ctx.first

        self.check(device, self.identity(kind, backward, lambda ctx, x: None), compiler)

    @every_kind
    def test_counter_that_starts_absent(self, device, kind):
        def backward(ctx, grad):
            ctx.calls = getattr(ctx, "calls", 0) + 1
            return grad * ctx.calls

        op = self.identity(kind, backward, lambda ctx, x: None)
        x = torch.ones((), device=device, requires_grad=True)
        y = op(x)
        # Unlike backward(), grad() is the same graph each time.
        with compiled_autograd._enable(COMPILERS["fullgraph"]):
            grads = [torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(3)]
        self.assertEqual([grad.item() for grad in grads], [1, 2, 3])
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)

    @every_kind
    @parametrize("compiler", COMPILERS)
    def test_del(self, device, kind, compiler):
        def setup(ctx, x):
            ctx.workspace = x.detach() * 3

        def backward(ctx, grad):
            if hasattr(ctx, "workspace"):
                grad = grad * ctx.workspace
                del ctx.workspace
            return grad

        self.check(device, self.identity(kind, backward, setup), compiler)

    @every_kind
    def test_writes_around_a_graph_break(self, device, kind):
        def setup(ctx, x):
            ctx.scale, ctx.scratch = 1.0, None

        def backward(ctx, grad):
            ctx.scratch = grad * ctx.scale
            torch._dynamo.graph_break()
            ctx.scale *= 2
            result = ctx.scratch
            del ctx.scratch
            return result

        self.check(device, self.identity(kind, backward, setup), "partial")

    @every_kind
    def test_attribute_named_real(self, device, kind):
        def setup(ctx, x):
            ctx.real = x.detach() * 2

        op = self.identity(kind, lambda ctx, grad: grad * ctx.real, setup)
        self.check(device, op, "fullgraph", backwards=1)

    def test_pin_custom_op_after_a_forward_graph_break(self, device):
        op = self.identity(
            "custom_op",
            lambda ctx, grad: grad * ctx.saved_tensors[0],
            lambda ctx, x: ctx.save_for_backward(x),
        )

        def fn(x):
            y = op(x)
            torch._dynamo.graph_break()
            return op(y).sum()

        x = torch.randn(4, device=device, requires_grad=True)
        (expected,) = torch.autograd.grad(fn(x), x)
        loss = torch.compile(fn, backend="eager")(x)
        counters.clear()
        with compiled_autograd._enable(COMPILERS["partial"]):
            loss.backward()
        self.assertEqual(x.grad, expected)
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)
        self.assertEqual(counters["stats"]["unique_graphs"], 1)
        self.assertEqual(dict(counters["graph_break"]), {})


instantiate_device_type_tests(TestBackwardContext, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
