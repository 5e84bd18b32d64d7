# Owner(s): ["module: functionalization"]

import torch
from torch import Tensor
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


@torch.library.custom_op("hop_results_test::write_cos_", mutates_args=["out"])
def write_cos_(x: Tensor, out: Tensor) -> None:
    out.copy_(x.cos())


@torch.library.custom_op("hop_results_test::sin", mutates_args=())
def sin(x: Tensor, buffer: Tensor) -> Tensor:
    return x.sin()


def backward(ctx, grad):
    x, buffer = ctx.saved_tensors
    write_cos_(x, buffer)
    return grad * buffer, None


sin.register_fake(lambda x, buffer: torch.empty_like(x))
sin.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def with_cond(x, buffer):
    return torch.cond(x.sum() > 0, lambda t, u: sin(t, u), lambda t, u: -t, (x, buffer))


class TestMutatingSubgraph(TestCase):
    def test_backward_subgraph_mutates_an_input(self, device):
        backend = AotEagerAndRecordGraphs()
        x = torch.rand(4, device=device, requires_grad=True)
        buffer = torch.zeros(4, device=device)
        fn = torch.compile(with_cond, backend=backend, fullgraph=True)
        fn(x, buffer).sum().backward()
        self.assertEqual((x.grad, buffer), (x.cos(), x.cos()))
        self.assertIn("auto_functionalized_v2", backend.bw_graphs[0].code)


instantiate_device_type_tests(TestMutatingSubgraph, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
