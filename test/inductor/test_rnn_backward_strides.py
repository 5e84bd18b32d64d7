# Owner(s): ["module: inductor"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


def stand_in(x, weights, stride, buffer, state, cell, output, *rest):
    """Reads the memory of the saved output in order, as the real kernels do."""
    memory = output.as_strided((output.numel(),), (1,)).clone()
    return memory, state.clone(), state.clone(), [w.clone() for w in weights]


@instantiate_parametrized_tests
class TestRnnBackwardStrides(TestCase):
    @parametrize("name", ["_cudnn_rnn_backward", "miopen_rnn_backward"])
    def test_batch_first(self, name):
        op = getattr(torch.ops.aten, name).default
        # The mode, the hidden size, cuDNN's projection size and the number of layers.
        sizes = (1, 3, 0, 1) if "cudnn" in name else (1, 3, 1)

        def backward(x, weight, state, output):
            tensors = x, [weight], 1, weight, state, None, output, x, None, None
            options = True, 0.0, True, False, [], None, weight, [True] * 4
            return (op(*tensors, *sizes, *options)[0],)

        output = torch.randn(5, 2, 3).transpose(0, 1)
        inputs = torch.randn(2, 5, 3), torch.randn(3, 3), torch.randn(1, 2, 3), output
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(name, stand_in, "CPU")
            compiled = torch._inductor.compile(make_fx(backward)(*inputs), inputs)
            self.assertEqual(compiled(*inputs), backward(*inputs))


if __name__ == "__main__":
    run_tests()
