"""Runs tests on two ranks, in processes that a whole test class shares."""

import datetime
import functools
import multiprocessing
import os
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor

from compiled_autograd_utils import CompiledAutogradTestCase

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters


# A group aborts if a callback on its own thread drops the last reference to it.
_groups = []


def _run(cls, name, rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    _groups.append(dist.group.WORLD)
    torch._dynamo.reset()
    counters.clear()
    try:
        getattr(cls(name), name)()
    finally:
        dist.destroy_process_group()


def on_two_ranks(test):
    @functools.wraps(test)
    def wrapper(self, *args, **kwargs):
        if dist.is_initialized():
            return test(self, *args, **kwargs)
        with tempfile.TemporaryDirectory() as folder:
            job = functools.partial(_run, type(self), self._testMethodName)
            store = os.path.join(folder, "store")
            runs = [p.submit(job, rank, store) for rank, p in enumerate(self.ranks)]
            for error in filter(None, [run.exception() for run in runs]):
                raise error

    return wrapper


@unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
class TwoRanksTestCase(CompiledAutogradTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        spawn = multiprocessing.get_context("spawn")
        cls.ranks = [ProcessPoolExecutor(1, spawn) for _ in range(2)]
        for process in cls.ranks:
            cls.addClassCleanup(process.shutdown)


class Experts(torch.nn.Module):
    """Each rank uses the expert of its number, and so leaves the other unused."""

    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Linear(4, 4)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        return self.experts[dist.get_rank()](self.trunk(x).tanh())


def train(context, model, steps=3, zero_grad=True):
    """Gives the gradients of each step, for batches that differ between the ranks."""
    torch.manual_seed(1 + dist.get_rank())
    grads = []
    for _ in range(steps):
        if zero_grad:
            model.zero_grad()
        loss = model(torch.randn(3, 4, requires_grad=True)).square().mean()
        with context:
            loss.backward()
        grads.append(
            [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]
        )
    return grads
