# Owner(s): ["module: compiled autograd"]

import contextlib
import copy
import os
import sys
import tempfile
import unittest

import torch
import torch.distributed as dist
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.autograd.graph import queue_callback
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def compiled(**options):
    return compiled_autograd._enable(torch.compile(backend="aot_eager", **options))


def queue_on_engine(callback):
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class TestFinalCallbacks(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def backward(self, x, context, *hooks):
        """Runs a backward that calls the hooks in their order."""
        y = x
        for hook in reversed(hooks):
            y = y.sin()
            y.register_hook(hook)
        with context:
            y.sum().backward()

    @parametrize("how", ["traced", "untraced", "no_dynamo"])
    @parametrize("queue", [queue_callback, queue_on_engine], lambda fn: fn.__name__)
    def test_once_and_in_order_after_the_backward(self, device, how, queue):
        x, log = torch.ones(2, device=device, requires_grad=True), []

        def first():
            log.append(("first", x.grad is not None))
            queue(lambda: log.append("queued by first"))

        def hook(grad):
            queue(first)
            queue(lambda: log.append("second"))

        if how == "untraced":
            hook = torch.compiler.disable(hook)
        for _ in range(2):
            x.grad = None
            no_dynamo = compiled_autograd._enable(lambda gm: gm)
            self.backward(x, no_dynamo if how == "no_dynamo" else compiled(), hook)
        self.assertEqual(log, [("first", True), "second", "queued by first"] * 2)
        if how == "traced":
            self.assertEqual(dict(counters["graph_break"]), {})

    def test_traced_and_untraced_hooks_share_one_queue(self, device):
        def run(context):
            log = []

            def hook(grad):
                doubled = grad * 2
                queue_on_engine(lambda: log.append(doubled))

            x = torch.ones(2, device=device, requires_grad=True)
            self.backward(x, context, hook, torch.compiler.disable(hook), hook)
            return log

        self.assertEqual(run(compiled()), run(contextlib.nullcontext()))

    def test_traced_where_graph_breaks_are_errors(self, device):
        log = []

        def strict(grad):
            with torch._dynamo.error_on_graph_break(True):
                queue_on_engine(lambda: log.append("ran"))

        x = torch.ones(2, device=device, requires_grad=True)
        self.backward(x, compiled(), strict, lambda _: torch._dynamo.graph_break())
        self.assertEqual(log, ["ran"])

    def test_nested_backward_has_its_own_queue(self, device):
        x, log = torch.ones(2, device=device, requires_grad=True), []

        @torch.compiler.disable
        @torch.enable_grad()
        def outer(grad):
            queue_callback(lambda: log.append("outer"))
            self.backward(
                torch.ones_like(x, requires_grad=True),
                contextlib.nullcontext(),
                lambda _: queue_callback(lambda: log.append("inner")),
            )
            log.append("inner returned")

        self.backward(x, compiled(), outer)
        self.assertEqual(log, ["inner", "inner returned", "outer"])

    def test_error_drops_the_rest(self, device):
        x, log = torch.ones(2, device=device, requires_grad=True), []

        def fail():
            raise ValueError("from a callback")

        def hook(grad):
            queue_callback(fail)
            queue_callback(lambda: log.append("dropped"))

        with self.assertRaisesRegex(ValueError, "from a callback"):
            self.backward(x, compiled(), hook)
        self.backward(x, compiled(), lambda grad: None)
        self.assertEqual(log, [])

    def test_pin_fullgraph_traces_the_callbacks(self, device):
        x = torch.ones(2, device=device, requires_grad=True)
        traced = torch.zeros((), device=device)

        def hook(grad):
            queue_on_engine(lambda: traced.add_(torch.compiler.is_dynamo_compiling()))

        self.backward(x, compiled(fullgraph=True), hook)
        self.assertEqual(traced, 1)


def train_on_rank(rank, store, wrapper):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4)
    )
    reference = copy.deepcopy(model)
    if wrapper == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (2,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    else:
        torch._dynamo.config.optimize_ddp = "python_reducer"
        model = torch.nn.parallel.DistributedDataParallel(model)
    runs = []

    def compiler(gm):
        fn = torch.compile(gm, backend="aot_eager")
        return lambda *args: runs.append(gm) or fn(*args)

    for batches in torch.randn(2, 2, 3, 4):
        reference(batches).square().mean().backward()
        loss = model(batches[rank]).square().mean()
        with compiled_autograd._enable(compiler):
            loss.backward()
        grads = [p.grad for p in model.parameters()]
        if wrapper == "fsdp2":
            grads = [grad.full_tensor() for grad in grads]
        torch.testing.assert_close(grads, [p.grad for p in reference.parameters()])
    torch.testing.assert_close(len(runs), 2)
    torch.testing.assert_close(counters["stats"]["unique_graphs"] > 0, True)
    dist.destroy_process_group()


@unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
class TestDataParallel(TestCase):
    def train(self, wrapper):
        with tempfile.TemporaryDirectory() as folder:
            store = os.path.join(folder, "store")
            torch.multiprocessing.spawn(train_on_rank, (store, wrapper), nprocs=2)

    def test_fsdp2_reduces_every_gradient(self):
        self.train("fsdp2")

    def test_pin_ddp_python_reducer(self):
        self.train("ddp")


instantiate_device_type_tests(TestFinalCallbacks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
