# Owner(s): ["module: compiled autograd"]

from types import SimpleNamespace
from unittest import mock

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf, nonreentrant

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees
from torch._inductor.cudagraph_trees import CompilationMode, CUDAGraphTreeManager
from torch._inductor.test_case import run_tests
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
    onlyCUDA,
)
from torch.testing._internal.common_utils import parametrize


class Manager(CUDAGraphTreeManager):
    """The state of a tree manager, and a backend that changes it as a CUDA graph does."""

    def __init__(self):
        self.mode = self.current_node = None
        self.running_forwards_with_pending_backwards = False
        # For each graph that has run, whether it was safe from a new generation.
        self.held = []

    def ran_forward(self):
        self.mode = CompilationMode.FORWARD
        self.running_forwards_with_pending_backwards = True

    def backend(self, gm, inputs):
        def run(*args):
            self.held.append(self.running_forwards_with_pending_backwards)
            self.mode, outputs = CompilationMode.INFERENCE, gm(*args)
            pool = [output.untyped_storage() for output in outputs]
            self.current_node = SimpleNamespace(path_live_weakrefs=lambda: pool)
            return outputs

        return run

    def overwrite(self):
        for storage in self.current_node.path_live_weakrefs():
            storage.fill_(0)


class TestCudaGraphs(FallbackTestCase):
    def manager(self):
        manager, local = Manager(), cudagraph_trees.local
        container = SimpleNamespace(tree_manager=manager)
        self.enterContext(
            mock.patch.dict(local.tree_manager_containers, {9: container})
        )
        return manager

    @onlyCPU
    def test_recorded_forward_keeps_its_backward(self, device):
        manager = self.manager()

        def job(context):
            x = leaf(device, 1, 2)
            loss = torch.compile(torch.sin, backend="aot_eager")(x).sum()
            manager.ran_forward()
            with context:
                loss.backward()
            return x.grad

        self.assertFallsBack(
            job, "in a CUDA graph", context=torch.compiler.compiled_autograd()
        )

    @onlyCPU
    def test_inlined_backward_ends_the_generation(self, device):
        manager, x = self.manager(), leaf(device, 1, 2)
        losses = [torch.compile(torch.sin, backend="aot_eager")(x).sum()] * 2
        manager.ran_forward()
        with torch.compiler.compiled_autograd(torch.compile(backend=manager.backend)):
            for loss in losses:
                torch.autograd.grad(loss, x, retain_graph=True)
                self.assertFalse(manager.running_forwards_with_pending_backwards)
        self.assertEqual(manager.held, [True, True])

    @onlyCPU
    def test_gradients_outlive_the_next_replay(self, device):
        manager, x = self.manager(), leaf(device, 1, 2)
        with torch.compiler.compiled_autograd(torch.compile(backend=manager.backend)):
            x.sin().sum().backward()
            manager.overwrite()
            (grad,) = torch.autograd.grad(x.sin().sum(), x)
            manager.overwrite()
        self.assertEqual([x.grad, grad], [x.cos()] * 2)

    @onlyCUDA
    @parametrize("compiled_forward", [False, True])
    @parametrize("checkpointed", [False, True])
    def test_accumulation(self, device, checkpointed, compiled_forward):
        def forward(x):
            for _ in range(3):
                x = nonreentrant(torch.sin, x) if checkpointed else x.sin()
            return x.sum()

        overhead = torch.compile(mode="reduce-overhead")
        fn = overhead(forward) if compiled_forward else forward
        x, twin = leaf(device, 1, 2), leaf(device, 1, 2)
        for step in range(9):  # a warm-up, a recording and a replay of each graph
            if step % 3 == 0:
                x.grad = twin.grad = None
            forward(twin * step).backward()
            loss = fn(x * step)
            with torch.compiler.compiled_autograd(overhead):
                loss.backward()
            self.assertEqual(x.grad, twin.grad)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    @onlyCUDA
    def test_attention_with_dropout(self, device):
        def job(context):
            x, grads = torch.randn(2, 2, 16, 16, device=device, requires_grad=True), []
            for _ in range(4):
                with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                    y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
                with context:
                    grads += torch.autograd.grad(y.sum() / 3, x)
            return grads

        with torch._inductor.config.patch({"triton.cudagraphs": True}):
            self.assertSameAsEager(job, backend=None)


instantiate_device_type_tests(TestCudaGraphs, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
