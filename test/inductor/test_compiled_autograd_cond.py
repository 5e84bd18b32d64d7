# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def with_cond(x):
    return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))


class TestCondInBackward(TestCase):
    @parametrize(
        "backend, fullgraph",
        [("aot_eager", False), ("aot_eager", True), ("inductor", False)],
    )
    def test_after_a_compiled_forward(self, device, backend, fullgraph):
        compiler = torch.compile(backend=backend, fullgraph=fullgraph)
        for sign in (1, -1):
            x = (sign * torch.rand(3, 2, device=device)).requires_grad_()
            (expected,) = torch.autograd.grad(with_cond(x).sum(), x)
            loss = torch.compile(with_cond, backend=backend, fullgraph=True)(x).sum()
            with compiled_autograd._enable(compiler, dynamic=fullgraph):
                loss.backward()
            self.assertEqual(x.grad, expected)
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)
        self.assertEqual(dict(counters["graph_break"]), {})


instantiate_device_type_tests(TestCondInBackward, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
