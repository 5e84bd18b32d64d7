# Owner(s): ["module: inductor"]

import copy
from contextlib import nullcontext

import torch
from torch import nn
from torch._dynamo.compiled_autograd import _enable
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def sgd(parameter):
    with torch.no_grad():
        parameter.sub_(parameter.grad, alpha=0.5)
    parameter.grad = None


class TestHookUpdatesParameter(TestCase):
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_sgd_in_a_hook(self, device, backend):
        # The backward of the second Linear has both its weight and a view of it.
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
        batches = torch.randn(3, 2, 4, device=device)
        compiler = torch.compile(backend=backend, fullgraph=True)

        def train(enabled):
            net = copy.deepcopy(model)
            for parameter in net.parameters():
                parameter.register_post_accumulate_grad_hook(sgd)
            for batch in batches:
                loss = net(batch).square().sum()
                with _enable(compiler, dynamic=False) if enabled else nullcontext():
                    loss.backward()
            return net.state_dict()

        self.assertEqual(train(enabled=True), train(enabled=False))
        self.assertEqual(counters["stats"]["unique_graphs"], 1)


instantiate_device_type_tests(
    TestHookUpdatesParameter, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
