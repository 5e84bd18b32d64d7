"""A backward that reports whether it was compiled, and ways to run it on a thread."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


TIMEOUT = 60


def no_dynamo(gm):
    return gm


@torch.compiler.disable
@torch.enable_grad()
def step(device, hook=lambda: None):
    """Runs a backward, checks its gradient, and returns whether it was compiled."""
    x = torch.linspace(0, 1, 3, device=device, requires_grad=True)
    y, compiled = x.sin(), []

    @torch.compiler.disable
    def probe(grad):
        # Only the eager engine keeps track of its node.
        compiled.append(torch._C._current_autograd_node() is None)
        hook()

    y.register_hook(probe)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
    return compiled == [True]


def on_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result(TIMEOUT)


@contextlib.contextmanager
def paused(fn):
    """Runs fn(pause) on a thread, and the block while that thread is in pause()."""
    reached, released = threading.Event(), threading.Event()

    def pause():
        reached.set()
        released.wait(TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(fn, pause)
        try:
            reached.wait(TIMEOUT)
            yield future
        finally:
            released.set()
        future.result(TIMEOUT)
