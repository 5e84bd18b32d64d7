# Owner(s): ["module: custom-operators"]

import itertools

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_fw_bw_and_get_code
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode


NAMESPACES = (f"inplace_test{i}" for i in itertools.count())
APIS = ["custom_op", "library"]

VIEWS = {
    "whole": lambda t: t,
    "stepped": lambda t: t[::2],
    "column": lambda t: t.t()[1],
}

TRANSFORMS = {
    "grad": grad,
    "per_sample": lambda fn: lambda x: vmap(grad(fn))(torch.stack([x, -x])),
    "second_order": lambda fn: jacrev(grad(fn)),
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacfwd_of_jacfwd": lambda fn: jacfwd(jacfwd(fn)),
    "reverse_over_forward": lambda fn: jacrev(jacfwd(fn)),
}


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)
    ctx.save_for_forward(*inputs)


def product_rule(ctx, dx, dy):
    x, y = ctx.saved_tensors
    return dx * y + x * dy


def sample(device):
    return torch.linspace(-1, 1, 6, device=device, dtype=torch.float64).view(3, 2)


def loss(mul_, view):
    def run(x):
        hidden = x + 2
        before = hidden.view(-1)
        mul_(VIEWS[view](hidden), VIEWS[view](x.cos()))
        return (hidden.sin() + before.view(3, 2)).sum()

    return run


def gradient(fn, x):
    return torch.autograd.grad(fn(x.requires_grad_()), x)


class TestInplace(TestCase):
    def define(self, arguments, write, api="custom_op"):
        def kernel(x, *args):
            # Through .data, as a hand-written kernel: no history, and no version bump.
            write(x.data, *(t.data if torch.is_tensor(t) else t for t in args))
            return x

        self.library = torch.library.Library(next(NAMESPACES), "FRAGMENT")
        self.addCleanup(self.library._destroy)
        name = f"{self.library.ns}::op_"
        schema, tags = f"(Tensor(a!) x{arguments}) -> Tensor(a!)", (torch.Tag.inplace,)
        if api == "library":
            self.library.define(f"op_{schema}", tags=tags)
            self.library.impl("op_", kernel, "CompositeExplicitAutograd")
            self.library.impl("op_", lambda x, *args: x, "Meta")
        else:
            torch.library.custom_op(
                name, kernel, mutates_args=["x"], schema=schema, tags=tags
            )
        return torch._library.utils.lookup_op(name)

    def register(self, op, backward, setup_context=None, jvp=None, **options):
        torch.library.register_autograd(
            op, backward, setup_context=setup_context, lib=self.library, **options
        )
        if jvp is not None:
            torch.library.register_jvp(op, jvp, lib=self.library)
        return op

    def define_mul(self, api="custom_op", **options):
        op = self.define(", Tensor y", torch.Tensor.mul_, api)
        return self.register(
            op,
            lambda ctx, g: (g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]),
            save_inputs,
            product_rule,
            **options,
        )

    def define_exp(self, **options):
        def formula(ctx, vector):
            return vector * ctx.saved_tensors[0]

        def setup_context(ctx, inputs, output):
            save_inputs(ctx, [output], None)

        op = self.define("", torch.Tensor.exp_)
        return self.register(op, formula, setup_context, formula, **options)

    @parametrize("view", VIEWS)
    @parametrize("api", APIS)
    def test_gradcheck(self, device, view, api):
        fn, x = loss(self.define_mul(api), view), sample(device).requires_grad_()
        self.assertEqual(fn(x), loss(torch.Tensor.mul_, view)(x))
        self.assertTrue(
            gradcheck(fn, x, check_forward_ad=True, check_batched_forward_grad=True)
        )
        self.assertTrue(gradgradcheck(fn, x, check_fwd_over_rev=True))

    @parametrize("view", VIEWS)
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_compiled(self, device, view, backend):
        fn = torch.compile(
            loss(self.define_mul(), view), backend=backend, fullgraph=True
        )
        expected = gradient(loss(torch.Tensor.mul_, view), sample(device))
        self.assertEqual(gradient(fn, sample(device)), expected)

    @parametrize("view", VIEWS)
    def test_compiled_write_to_an_input(self, device, view):
        def use(write):
            def fn(x):
                hidden = x + 2
                write(hidden, x.cos())
                return hidden.sin().sum()

            return gradient(fn, sample(device))

        def writer(mul_):
            return lambda x, y: mul_(VIEWS[view](x), VIEWS[view](y)).sum()

        compiled = torch.compile(
            writer(self.define_mul()), backend="aot_eager", fullgraph=True
        )
        self.assertEqual(use(compiled), use(writer(torch.Tensor.mul_)))

    @parametrize("name", TRANSFORMS)
    @parametrize("view", ["whole", "stepped"])
    def test_transforms(self, device, name, view):
        transform, x = TRANSFORMS[name], sample(device)
        actual = transform(loss(self.define_mul(), view))(x)
        self.assertEqual(actual, transform(loss(torch.Tensor.mul_, view))(x))

    @parametrize("name", ["grad", "jacfwd"])
    def test_target_that_had_no_derivative(self, device, name):
        def use(mul_):
            def fn(x):
                target = torch.full_like(x, 2)
                result = mul_(mul_(target, x.detach())[1:], x[1:])
                return target.sin().sum() + result.sum()

            return TRANSFORMS[name](fn)(sample(device))

        self.assertEqual(use(self.define_mul()), use(torch.Tensor.mul_))

    def test_inductor_writes_in_place(self, device):
        exp_ = self.define_exp()

        def fn(x, exp_=exp_):
            return exp_(x @ x.t()).sum()

        x = sample(device).requires_grad_()
        _, (forward, _) = run_fw_bw_and_get_code(lambda: torch.compile(fn)(x))
        self.assertRegex(forward, r"(?s)out=(buf\d+)\).*op_\.default\(\1\)")
        self.assertEqual((x.grad,), gradient(lambda x: fn(x, torch.Tensor.exp_), x))

    @parametrize("copy_input", [False, True])
    def test_copy_input(self, device, copy_input):
        class Count(TorchDispatchMode):
            clones = 0

            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                self.clones += func is torch.ops.aten.clone.default
                return func(*args, **kwargs or {})

        exp_, x = self.define_exp(copy_input=copy_input), sample(device)
        with Count() as count:
            actual = gradient(lambda x: exp_(x + 1).sum(), x)
        self.assertEqual(actual, ((x + 1).exp(),))
        self.assertEqual(count.clones, int(copy_input))

    @parametrize("name", ["grad", "jacfwd"])
    def test_target_is_also_read(self, device, name):
        mul_, x = self.define_mul(copy_input=False), sample(device)

        def fn(x):
            hidden = x + 1
            return mul_(hidden, hidden).sum()

        self.assertEqual(TRANSFORMS[name](fn)(x), 2 * (x + 1))

    @parametrize("api", APIS)
    def test_overwritten_saved_tensor_raises(self, device, api):
        mul_, x = self.define_mul(api), sample(device).requires_grad_()
        hidden = x + 1
        saved_by_the_op = mul_(hidden, hidden.detach())
        saved_before = x.exp()
        with torch.no_grad():
            mul_(saved_before, x)
        for y in saved_by_the_op, saved_before:
            with self.assertRaisesRegex(RuntimeError, "modified by an inplace"):
                y.sum().backward()

    def test_none_for_the_target_spares_the_rest_of_its_base(self, device):
        zero_ = self.register(self.define("", torch.Tensor.zero_), lambda ctx, g: None)

        def use(zero_):
            return gradient(lambda x: zero_((x * 2)[0])._base.sum(), sample(device))

        self.assertEqual(use(zero_), use(torch.Tensor.zero_))

    def test_refused_before_the_write(self, device):
        mul_, x = self.define_mul(), sample(device).requires_grad_()
        hidden = x + 0
        for target, message in [
            (x, "a leaf Variable that requires grad is being used in an in-place"),
            (x[0], "a view of a leaf Variable that requires grad"),
            (hidden.unbind()[0], "is a view and is being modified inplace"),
        ]:
            for op in torch.Tensor.mul_, mul_:
                with self.assertRaisesRegex(RuntimeError, message):
                    op(target, torch.full_like(target, 2))
        self.assertEqual([x, hidden], [sample(device)] * 2)

    def test_no_jvp_is_refused_before_the_write(self, device):
        op = self.register(self.define("", torch.Tensor.neg_), lambda ctx, g: -g)
        x = sample(device)
        with forward_ad.dual_level():
            with self.assertRaisesRegex(NotImplementedError, "op_.*register_jvp"):
                op(forward_ad.make_dual(x, torch.ones_like(x)))
        self.assertEqual(x, sample(device))

    def test_leaf_under_no_grad(self, device):
        def use(mul_):
            x, y = sample(device).requires_grad_(), sample(device)
            with torch.no_grad(), forward_ad.dual_level():
                for other in y, *[forward_ad.make_dual(y, y.cos())] * 2:
                    self.assertIs(mul_(x, other), x)
                return x.is_leaf, x.requires_grad, *forward_ad.unpack_dual(x)

        self.assertEqual(use(self.define_mul()), use(torch.Tensor.mul_))


instantiate_device_type_tests(TestInplace, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
