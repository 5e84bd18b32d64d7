# Owner(s): ["module: dynamo"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestFullgraphDisabled(TestCase):
    @parametrize("fullgraph", [False, True])
    def test_runs_eagerly_and_compiles_later(self, device, fullgraph):
        def inner(t):
            return t.sin()

        counter, x = CompileCounter(), torch.ones(2, device=device)
        compiled = torch.compile(
            lambda t: inner(t) + 1, backend=counter, fullgraph=fullgraph
        )
        with torch._dynamo.config.patch(disable=True):
            self.assertEqual(compiled(x), x.sin() + 1)
        self.assertEqual(counter.frame_count, 0)
        self.assertEqual(compiled(x), x.sin() + 1)
        self.assertEqual((counter.frame_count, counter.op_count), (1, 2))


instantiate_device_type_tests(
    TestFullgraphDisabled, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
