# Owner(s): ["module: compiled autograd"]

import functools
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase


def on_device():
    return torch._C._acc.create_empty_tensor((1,), torch.float32)


class ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, work):
        ctx.work = work
        return on_device()

    @staticmethod
    def backward(ctx, grad):
        ctx.work()
        return None, None


def in_backward(work, **options):
    """Returns what work() gives in the backward of a node of the device."""
    results = []
    y = ToDevice.apply(
        torch.ones(1, requires_grad=True), lambda: results.append(work())
    )
    y.backward(on_device(), **options)
    return results[0]


@torch.enable_grad()
def is_compiled():
    x, nodes = torch.ones(1, requires_grad=True), []
    y = x.sin()

    @torch.compiler.disable
    def probe(grad):
        nodes.append(torch._C._current_autograd_node())

    y.register_hook(probe)
    y.backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
    return nodes != [y.grad_fn]


def context_in_a_hook():
    context = torch.compiler.compiled_autograd(lambda gm: gm)
    has_own_thread = in_backward(threading.get_ident) != threading.get_ident()
    return has_own_thread, in_backward(context(is_compiled))


def hook_of_a_fallback():
    counters.clear()
    with torch.compiler.compiled_autograd(lambda gm: gm):
        seen = in_backward(
            lambda: torch._dynamo.config.compiled_autograd,
            create_graph=True,
            retain_graph=False,
        )
    return seen, counters["compiled_autograd"]["fallbacks"]


def hook_where_it_is_turned_off():
    def off():
        with torch.compiler.compiled_autograd(enabled=False):
            compiled = in_backward(is_compiled)
        return compiled, counters["compiled_autograd"]["fallbacks"]

    counters.clear()
    with (
        torch._dynamo.compiled_autograd._enable(lambda gm: gm),
        ThreadPoolExecutor() as pool,
    ):
        return pool.submit(off).result()


class TestDeviceThreads(TestCase):
    """A device that is written in Python has a thread in the engine, as CUDA has."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # A process has to register it before its first backward.
        register = (
            torch.utils.backend_registration._setup_privateuseone_for_python_backend
        )
        process = ProcessPoolExecutor(
            1,
            multiprocessing.get_context("spawn"),
            functools.partial(register, "plain"),
        )
        cls.process = process
        cls.addClassCleanup(process.shutdown)

    def test_pin_context_in_a_hook(self):
        self.assertEqual(self.process.submit(context_in_a_hook).result(), (True, True))

    def test_hook_of_a_fallback_sees_the_context(self):
        self.assertEqual(self.process.submit(hook_of_a_fallback).result(), (True, 1))

    def test_hook_where_it_is_turned_off(self):
        self.assertEqual(
            self.process.submit(hook_where_it_is_turned_off).result(), (False, 0)
        )


if __name__ == "__main__":
    run_tests()
