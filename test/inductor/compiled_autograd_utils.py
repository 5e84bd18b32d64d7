"""What the tests that compare a compiled backward with an eager one have in common."""

import contextlib
import functools
from collections import Counter

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.test_case import TestCase
from torch.utils.checkpoint import checkpoint


reentrant = functools.partial(checkpoint, use_reentrant=True)
nonreentrant = functools.partial(checkpoint, use_reentrant=False)


def leaf(device, *values):
    return torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


class HandWrittenCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fn, x):
        ctx.fn = fn
        ctx.save_for_backward(x)
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.fn(x), grad)
        return None, x.grad


class OpRecorder:
    """A backend that counts the graphs that it compiles, their ops, and their runs."""

    def __init__(self):
        self.graphs, self.runs, self.ops = 0, 0, Counter()
        self.backend = aot_autograd(
            fw_compiler=self._compile, keep_inference_input_mutations=True
        )

    def _compile(self, gm, example_inputs):
        self.graphs += 1
        self.ops.update(str(node.target) for node in gm.graph.nodes)

        def run(*args):
            self.runs += 1
            return gm(*args)

        return make_boxed_func(run)


class _Enable(contextlib.ExitStack):
    """Can be entered more than once."""

    def __init__(self, compiler):
        super().__init__()
        self.compiler = compiler

    def __enter__(self):
        self.enter_context(torch._dynamo.compiled_autograd._enable(self.compiler))


class EnableTestCase(TestCase):
    def assertSameAsEager(self, job, backend="aot_eager", fullgraph=False):
        """job(context) gives the same with and without _enable() for a context."""
        torch.manual_seed(0)
        expected = job(contextlib.nullcontext())
        torch.manual_seed(0)
        captures = counters["compiled_autograd"]["captures"]
        actual = job(_Enable(torch.compile(backend=backend, fullgraph=fullgraph)))
        self.assertEqual(actual, expected, exact_dtype=True)
        self.assertGreater(counters["compiled_autograd"]["captures"], captures)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)


class CompiledAutogradTestCase(TestCase):
    def assertSameAsEager(self, job, backend="aot_eager", fullgraph=False, **options):
        """
        job(context) gives the same with compiled autograd on and off. It enters the
        context for each backward. With no backend, the default compiler is used.
        """
        torch.manual_seed(0)
        expected = job(torch.compiler.compiled_autograd(enabled=False))
        torch.manual_seed(0)
        captures = counters["compiled_autograd"]["captures"]
        compiler = backend and torch.compile(backend=backend, fullgraph=fullgraph)
        actual = job(torch.compiler.compiled_autograd(compiler, **options))
        self.assertEqual(actual, expected, exact_dtype=True)
        self.assertGreater(counters["compiled_autograd"]["captures"], captures)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)
