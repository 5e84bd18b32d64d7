# Owner(s): ["module: compiled autograd"]

import operator

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf, nonreentrant, reentrant

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def double(grad):
    return grad * 2


def double_all(grads, *_):
    return tuple(grad * 2 for grad in grads)


def halve_grad(tensor):
    tensor.grad.div_(2)


class Remover:
    def __init__(self, tensor):
        self.handles = {"double": tensor.register_hook(double)}

    def clear(self):
        for handle in self.handles.values():
            handle.remove()

    def __call__(self):
        self.clear()


# Each takes a leaf and a tensor further up, and returns what a later hook is to do.
ACTIONS = {
    "tensor": lambda x, y: lambda: y.register_hook(double),
    "leaf": lambda x, y: lambda: x.register_post_accumulate_grad_hook(halve_grad),
    "node_pre": lambda x, y: lambda: y.grad_fn.register_prehook(double_all),
    "node_post": lambda x, y: lambda: y.grad_fn.register_hook(double_all),
    "remove": lambda x, y: Remover(y),
}


def training(device, action, hide=lambda fn: fn, steps=2):
    def job(context):
        grads = []
        for _ in range(steps):
            x = leaf(device, 1, 2)
            y = x.sin()
            z, act = y.exp(), hide(action(x, y))

            def acts(grad):
                act()  # noqa: B023

            z.register_hook(acts)
            with context:
                z.sum().backward()
            grads.append(x.grad)
        return grads

    return job


class TestActingHooks(FallbackTestCase):
    @parametrize("name", ACTIONS)
    def test_falls_back(self, device, name):
        job = training(device, ACTIONS[name])
        self.assertFallsBack(job, r"the hook acts \(.*\) adds or removes hooks", 2)

    @parametrize("name", ACTIONS)
    def test_raises_if_seen_too_late(self, device, name):
        job = training(device, ACTIONS[name], torch.compiler.disable, steps=1)
        context = torch.compiler.compiled_autograd(torch.compile(backend="aot_eager"))
        with self.assertRaisesRegex(RuntimeError, "too late.*the hook acts"):
            job(context)
        self.assertFallsBack(job, "the hook acts", context=context)

    def test_enable_raises(self, device):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            with self.assertRaisesRegex(RuntimeError, "too late.*the hook acts"):
                training(device, ACTIONS["tensor"])(torch.enable_grad())

    def test_backward_function(self, device):
        class Registers(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.x = x
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                ctx.x.register_hook(double)
                return grad

        def job(context):
            x = leaf(device, 1, 2)
            with context:
                Registers.apply(x).sum().backward()
            return x.grad

        self.assertFallsBack(job, r"Registers\.backward")

    def test_current_node(self, device):
        def job(context):
            x, names = leaf(device, 1, 2), []

            def unpack(saved):
                names.append(torch._C._current_autograd_node().name())
                return saved

            with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
                loss = x.sin().sum()
            with context:
                loss.backward()
            return x.grad, names

        self.assertFallsBack(job, "the hook unpack.*asks for the current autograd node")

    def test_current_node_in_a_graph_that_is_known(self, device):
        def backward(hook):
            x = leaf(device, 1, 2)
            x.register_hook(hook)
            with torch.compiler.compiled_autograd(operator.attrgetter("forward")):
                x.sin().sum().backward()

        def asks(grad):
            torch._C._current_autograd_node()

        backward(double)
        with self.assertRaisesRegex(RuntimeError, "too late.*the hook asks"):
            backward(asks)

    def test_pin_hook_that_removes_itself_is_compiled(self, device):
        def job(context):
            x = leaf(device, 1, 2)

            def once(grad):
                handle.remove()
                return grad * 2

            handle = x.register_hook(once)
            for _ in range(2):
                with context:
                    x.sin().sum().backward()
            return x.grad

        self.assertSameAsEager(job)

    def test_pin_hook_for_the_next_backward_is_compiled(self, device):
        def job(context):
            x = leaf(device, 1, 2)
            add = torch.compiler.disable(lambda x: (x.register_hook(double), None)[1])
            x.register_post_accumulate_grad_hook(add)
            for _ in range(2):
                with context:
                    x.sin().sum().backward()
            return x.grad

        self.assertSameAsEager(job)

    @parametrize("is_reentrant", [False, True])
    def test_pin_hooks_in_a_recomputation_are_compiled(self, device, is_reentrant):
        def block(x):
            y = x.sin()
            if y.requires_grad:
                y.register_hook(double)
                y.grad_fn.register_hook(double_all)
            return y.exp()

        def job(context):
            x = leaf(device, 1, 2)
            with context:
                (reentrant if is_reentrant else nonreentrant)(block, x).sum().backward()
            return x.grad

        self.assertSameAsEager(job)

    def test_pin_preview_leaves_no_trace(self, device):
        x = leaf(device, 1, 2)
        x.register_hook(double)
        loss = x.sin().sum()
        with torch.compiler.compiled_autograd(lambda gm: gm):
            loss.backward()
        self.assertEqual(x.grad, 2 * x.cos())
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)
        with self.assertRaisesRegex(RuntimeError, "a second time"):
            loss.backward()


instantiate_device_type_tests(TestActingHooks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
