# Owner(s): ["module: compiled autograd"]

import functools
import weakref

from compiled_autograd_utils import CompiledAutogradTestCase, leaf, nonreentrant

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCUDA,
)
from torch.testing._internal.common_utils import parametrize


class Stashes(torch.autograd.Function):
    """AOTAutograd does not save a tensor that is set on the ctx, but sets it too."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def block(x, factor, unused=None):
    # `factor` is an input, so that the partitioner cannot recompute it.
    return Stashes.apply(x.sin(), factor).sin()


class TestAotStep(CompiledAutogradTestCase):
    @parametrize("checkpointed", [False, True])
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_tensor_on_a_ctx(self, device, backend, checkpointed):
        compiled = torch.compile(block, backend=backend, fullgraph=True)
        call = functools.partial(nonreentrant, compiled) if checkpointed else compiled

        def job(context):
            grads = []
            for length in (2, 3, 4, 4):
                x = y = torch.randn(length, device=device, requires_grad=True)
                for _ in range(2):
                    args = y.tanh(), y.detach().cos(), x
                    y = call(*args)
                with context:
                    y.sum().backward()
                grads.append(x.grad)
            return grads

        self.assertSameAsEager(job, fullgraph=True)

    def test_missing_gradient_is_materialized(self, device):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def forward(x, y):
            return Stashes.apply(x, y).sum()

        def job(context):
            x, y = leaf(device, 1, 2), leaf(device, 3, 4)
            loss = forward(x, Doubles.apply(y))
            with context:
                loss.backward(retain_graph=True)
                loss.backward()
            return x.grad, y.grad

        self.assertSameAsEager(job)

    def test_hook_of_the_forward(self, device):
        def forward(x):
            y = block(x, factor)
            y.register_hook(lambda grad: grad * 3)
            return y.cos().sum()

        x, twin = leaf(device, 1, 2), leaf(device, 1, 2)
        factor = torch.tensor([3.0, 4.0], device=device)
        forward(twin).backward()
        with torch.compiler.compiled_autograd():
            torch.compile(forward, backend="aot_eager", fullgraph=True)(x).backward()
        self.assertEqual(x.grad, twin.grad)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    def test_saved_tensors_are_the_backwards_to_free(self, device):
        alive = []

        def bw_compiler(gm, inputs):
            def run(args):
                storages = [weakref.ref(t.untyped_storage()) for t in args]
                grads = gm(*args)
                args.clear()
                alive.append([ref() is not None for ref in storages])
                return grads

            run._boxed_call = True
            return run

        backend = torch._dynamo.backends.common.aot_autograd(
            fw_compiler=lambda gm, inputs: gm.forward, bw_compiler=bw_compiler
        )
        for enabled in (False, True):
            x = leaf(device, 1, 2) * 2
            y = torch.compile(block, backend=backend)(x, x.detach().cos())
            with torch.compiler.compiled_autograd(enabled=enabled):
                y.cos().sum().backward()
        self.assertIn(False, alive[0])
        self.assertEqual(alive[1], alive[0])

    @onlyCUDA
    def test_dropout_in_a_checkpoint(self, device):
        @torch.compile(fullgraph=True)
        def forward(x):
            return nonreentrant(lambda x: F.dropout(x.exp(), 0.5).sin(), x)

        x = torch.rand(4096, device=device, requires_grad=True)
        for _ in range(3):
            x.grad, y = None, forward(x)
            with torch.compiler.compiled_autograd():
                y.sum().backward()
            self.assertEqual(x.grad == 0, y == 0)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)


instantiate_device_type_tests(TestAotStep, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
