# Owner(s): ["module: compiled autograd"]

import warnings

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf, nonreentrant, reentrant

import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed, Unsupported
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.autograd import forward_ad
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize, subtest
from torch.testing._internal.logging_utils import logs_to_string
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode


def plain(fn, x):
    return fn(x)


def broken(gm, example_inputs):
    raise NotImplementedError("no kernel")


def sparse(x):
    return torch.sparse.mm(torch.eye(3, device=x.device).to_sparse(), x)


def jagged(x):
    offsets = torch.tensor([0, 1, 3], device=x.device)
    return torch.nested.nested_tensor_from_jagged(x, offsets).sin().values()


def packed(x):
    return nn.utils.rnn.pack_padded_sequence(x, [3, 1]).data


class Boxed(torch.autograd.Function):
    boxed_grads_call = True

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grads):
        return 2 * ctx.saved_tensors[0] * grads[0]


def training(device, op, wrap=plain):
    """Two steps that accumulate, with a hook on each side of `op` that counts its calls."""

    def job(context):
        x, calls = torch.randn(3, 2, device=device, requires_grad=True), []
        x.register_hook(lambda grad: calls.append("x"))
        for _ in range(2):
            y = wrap(lambda t: op(t.sin()).cos(), x)
            y.register_hook(lambda grad: calls.append("y"))
            with context:
                y.sum().backward()
        return x.grad, calls

    return job


OPS = [
    subtest((jagged, "NestedTensor"), name="before_the_capture"),
    subtest((Boxed.apply, "in BoxedBackward.*boxed_grads_call"), name="in_the_capture"),
    subtest((sparse, "sparse_coo"), name="in_dynamo"),
]


class TestFallback(FallbackTestCase):
    @parametrize("op,cause", OPS)
    @parametrize(
        "wrap",
        [plain, reentrant],
        name_fn=lambda f: "plain" if f is plain else "reentrant",
    )
    def test_fails(self, device, op, cause, wrap):
        self.assertFallsBack(training(device, op, wrap), cause, times=2)

    @parametrize("op,cause", OPS)
    def test_refused(self, device, op, cause):
        context = torch.compiler.compiled_autograd(fallback=False)
        with self.assertRaisesRegex(RuntimeError, cause.rpartition("*")[2]):
            training(device, op)(context)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    def test_formula_is_named(self, device):
        def job(context):
            x = torch.randn(3, 2, device=device, requires_grad=True)
            with context:
                packed(x.sin()).sum().backward()
            return x.grad

        self.assertFallsBack(job, "in PackPaddedSequence")

    def test_other_segments_are_compiled(self, device):
        job = training(
            device, lambda x: nonreentrant(torch.tanh, nonreentrant(sparse, x))
        )
        self.assertFallsBack(job, "sparse_coo", times=2)
        self.assertGreater(counters["stats"]["unique_graphs"], 0)

    def test_sparse_leaf_with_hooks(self, device):
        def job(context):
            x = torch.eye(2, device=device).to_sparse().requires_grad_()
            x.register_hook(lambda grad: grad * 2)
            x.register_post_accumulate_grad_hook(lambda x: None)
            with context:
                torch.sparse.mm(x, torch.randn(2, 2, device=device)).sum().backward()
            return x.grad

        self.assertFallsBack(job, "sparse_coo")

    def test_leaf_that_lacks_an_op(self, device):
        class Limited(TwoTensor):
            @classmethod
            def __torch_dispatch__(cls, func, types, args, kwargs):
                if func is torch.ops.aten.empty_like.default:
                    raise NotImplementedError("no empty_like")
                if func is torch.ops.aten.detach.default:
                    return Limited(args[0].a, args[0].b)
                return TwoTensor.__torch_dispatch__(func, types, args, kwargs)

            @staticmethod
            def __tensor_unflatten__(inner, meta, size, stride):
                return Limited(inner["a"], inner["b"])

        def job(context):
            x = Limited(*(torch.randn(3, device=device) for _ in "ab")).requires_grad_()
            with context:
                x.sin().sum().backward()
            return x.grad.a, x.grad.b

        self.assertFallsBack(job, "AccumulateGrad.*no empty_like")

    def test_backend_fails(self, device):
        job, compiler = training(device, torch.exp), torch.compile(backend=broken)
        context = torch.compiler.compiled_autograd(compiler)
        self.assertFallsBack(job, "no kernel", times=2, context=context)
        with self.assertRaisesRegex(BackendCompilerFailed, "no kernel"):
            job(torch.compiler.compiled_autograd(compiler, fallback=False))

    def test_backend_fails_after_a_graph_break(self, device):
        def fails_on_exp(gm, example_inputs):
            return broken(gm, example_inputs) if "ExpBackward" in gm.code else gm

        def job(context):
            x, calls = leaf(device, 1, 2), []
            y = x.exp()
            y.register_hook(torch.compiler.disable(calls.append))
            with context:
                y.sin().sum().backward()
            return x.grad, calls

        context = torch.compiler.compiled_autograd(torch.compile(backend=fails_on_exp))
        self.assertFallsBack(job, "no kernel", context=context)

    def test_create_graph(self, device):
        def job(context):
            x = leaf(device, 1, 2)
            y = nonreentrant(torch.tanh, x).sum()
            with context:
                (slope,) = torch.autograd.grad(y, x, create_graph=True)
                (y + slope.square().sum()).backward()
            return x.grad

        self.assertFallsBack(job, "create_graph")

    def test_vectorized_jacobian(self, device):
        def job(context):
            jacobian = torch.autograd.functional.jacobian
            with context:
                return jacobian(torch.sin, leaf(device, 1, 2), vectorize=True)

        self.assertFallsBack(job, "vectorize")

    def test_vmap_of_a_backward(self, device):
        def job(context):
            x = leaf(device, 1, 2)
            y = x.sin()
            with context:
                return torch.vmap(lambda v: torch.autograd.grad(y, x, v))(
                    torch.eye(2, device=device)
                )

        self.assertFallsBack(job, "torch.func")

    def test_forward_over_reverse(self, device):
        def job(context):
            with context, forward_ad.dual_level():
                x = forward_ad.make_dual(
                    leaf(device, 1, 2), torch.ones(2, device=device)
                )
                (grad,) = torch.autograd.grad(x.sin().sum(), x)
                return forward_ad.unpack_dual(grad).tangent

        self.assertFallsBack(job, "forward-mode")

    def test_dispatch_mode(self, device):
        def job(context):
            x = torch.ones(2, 2, device=device, requires_grad=True)
            with context, FlopCounterMode(display=False) as flops:
                (x @ x).sum().backward()
            return flops.get_total_flops()

        self.assertFallsBack(job, "FlopCounterMode")

    def test_anomaly_mode_names_the_op(self, device):
        with (
            torch.autograd.set_detect_anomaly(True),
            torch.compiler.compiled_autograd(),
        ):
            loss = (leaf(device, -1, 1).relu().sqrt() * 0).sum()
            with self.assertRaisesRegex(RuntimeError, "SqrtBackward0"):
                loss.backward()

    def test_error_of_the_user_is_no_fallback(self, device):
        class WrongShape(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, grad: grad + grad.new_ones(3))

        x = leaf(device, 1, 2)
        spent = x.sin().sum()
        spent.backward()
        context = torch.compiler.compiled_autograd(
            torch.compile(backend="eager"), fallback=True
        )
        with context, warnings.catch_warnings():
            warnings.filterwarnings("error", "Compiled autograd")
            with self.assertRaisesRegex(RuntimeError, "^The size of tensor a"):
                WrongShape.apply(x).sum().backward()
            with self.assertRaisesRegex(RuntimeError, "a second time"):
                spent.backward()
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    @parametrize("fallback", [False, True])
    def test_compiled_again_after_a_hook_raised(self, device, fallback):
        def job(context):
            x, fails = leaf(device, 1, 2), [True]

            def hook(grad):
                if fails[0]:
                    raise ValueError("from the hook")

            x.register_hook(hook)
            with context:
                with self.assertRaisesRegex(ValueError, "^from the hook"):
                    x.sin().sum().backward()
                fails[0] = False
                x.sin().sum().backward()
            return x.grad

        self.assertSameAsEager(job, fallback=fallback)
        self.assertEqual(counters["stats"]["unique_graphs"], 1)

    def test_hook_that_dynamo_skips_the_frame_for_is_a_step(self, device):
        def job(context):
            x, start = leaf(device, 1, 2), leaf(device, 3, 4)
            y, image = x.sin(), start.sin()
            y.register_hook(lambda grad: torch.autograd.grad(image, start, grad)[0])
            with context:
                y.exp().sum().backward()
            return x.grad

        self.assertSameAsEager(job)
        self.assertEqual(counters["stats"]["unique_graphs"], 2)

    def test_errors_that_always_raise(self, device):
        def context(compiler):
            return torch.compiler.compiled_autograd(compiler, fallback=True)

        x = leaf(device, 1, 2)
        with self.assertRaisesRegex(NotImplementedError, "no kernel"):
            with context(lambda gm: broken(gm, ())):
                x.sin().sum().backward()
        x.register_hook(torch.compiler.disable(lambda grad: None))
        with self.assertRaises(Unsupported):
            with context(torch.compile(backend="eager", fullgraph=True)):
                x.sin().sum().backward()
        with self.assertRaisesRegex(TypeError, "fallback must be a bool"):
            torch.compiler.compiled_autograd(fallback="no")

    def test_pin_enable_raises(self, device):
        loss = jagged(torch.ones(3, 2, device=device, requires_grad=True)).sum()
        with self.assertRaisesRegex(RuntimeError, "NestedTensor"):
            with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
                loss.backward()

    def test_steps_and_fallbacks_are_logged(self, device):
        def noisy(grad):
            torch._dynamo.graph_break()

        x = torch.ones(3, 2, device=device, requires_grad=True)
        y = nonreentrant(torch.tanh, sparse(x))
        y.register_hook(noisy)
        stream, logged = logs_to_string(
            "torch._dynamo.backward.engine.fallback", "graph_breaks"
        )
        with logged(), torch.compiler.compiled_autograd(torch.compile(backend="eager")):
            y.sum().backward()
        line = noisy.__code__.co_firstlineno
        self.assertIn(f"noisy ({__file__}:{line}) runs eagerly", stream.getvalue())
        self.assertRegex(stream.getvalue(), r"fallback.py:\d+ fell back: .*sparse_coo")


instantiate_device_type_tests(TestFallback, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
