# Owner(s): ["module: inductor"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class GuardOnSize(CustomGraphPass):
    """Guards as Inductor does before it chooses 32-bit indices."""

    def __init__(self):
        self.answers = []

    def __call__(self, graph):
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(x := node.meta["val"], torch.Tensor) and x.dim() == 1:
                self.answers.append(bool(x.shape[0] > 8))

    def uuid(self):
        return "guard on size"


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, data):
        ctx.save_for_backward(data)
        return x * data.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sum(), None


class TestUnliftedGuards(TestCase):
    def test_guard_on_the_size_of_a_saved_tensor(self, device):
        guard = GuardOnSize()
        with config.patch(post_grad_custom_post_pass=guard, fallback_by_default=True):
            for size in (6, 9, 7, 10):
                torch._dynamo.reset()
                x = torch.ones((), device=device, requires_grad=True)
                loss = Scale.apply(x, torch.ones(size, device=device))
                with compiled_autograd._enable(torch.compile(dynamic=True)):
                    loss.backward()
                self.assertEqual(x.grad, size)
        self.assertEqual(guard.answers, [False, True])
        self.assertEqual(counters["inductor"]["fxgraph_cache_hit"], 2)


instantiate_device_type_tests(TestUnliftedGuards, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
