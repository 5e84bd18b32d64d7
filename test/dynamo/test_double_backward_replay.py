# Owner(s): ["module: aotdispatch"]

import torch
from torch import nn
from torch._dynamo.test_case import run_tests, TestCase
from torch._functorch._aot_autograd.double_backward.replay import Replay


class TestReplay(TestCase):
    def replay_of(self, fn, *args):
        """Returns fn's results, the Replay of its graph, and the graph's inputs."""
        seen = []

        def backend(gm, inputs):
            seen.extend([gm, inputs])
            return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

        result = torch.compile(fn, backend=backend, fullgraph=True)(*args)
        gm, inputs = seen
        return result, Replay(gm, result.grad_fn._forward_cls.metadata, inputs), inputs

    def test_mutates_only_copies(self):
        norm = nn.BatchNorm1d(2)
        result, replay, inputs = self.replay_of(norm, torch.randn(4, 2))
        state = {name: value.clone() for name, value in norm.state_dict().items()}
        results, copies = replay(inputs)
        self.assertEqual([results[i] for i in replay.differentiable], [result])
        self.assertEqual((norm.state_dict(), len(copies)), (state, 3))
        self.assertEqual(replay.needed(inputs) & replay.mutated, set())

    def test_state_that_the_result_depends_on_is_needed(self):
        x, count = torch.ones(2, requires_grad=True), torch.ones(2)
        _, replay, inputs = self.replay_of(lambda: x * count.add_(1))
        self.assertEqual(len(replay.needed(inputs) & replay.mutated), 1)

    def test_sizes_that_depend_on_data(self):
        x, count = torch.ones(2, requires_grad=True), torch.ones(2)
        _, replay, inputs = self.replay_of(lambda: (x * count.add_(1))[x > 0].sum())
        self.assertEqual(len(replay.needed(inputs) & replay.mutated), 1)

    def test_runs_under_the_autocast_of_the_forward(self):
        x = torch.ones(2, 2, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            _, replay, inputs = self.replay_of(lambda: x @ x)
        self.assertEqual(replay(inputs)[0][0].dtype, torch.bfloat16)


if __name__ == "__main__":
    run_tests()
