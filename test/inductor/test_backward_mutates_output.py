# Owner(s): ["module: aotdispatch"]

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._functorch._aot_autograd.functional_utils import assert_functional_graph
from torch._inductor.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("output_test::tally_", mutates_args=["total"])
def tally_(total: Tensor, value: Tensor) -> None:
    total.add_(value)


@torch.library.custom_op("output_test::watched", mutates_args=[])
def watched(x: Tensor, total: Tensor) -> Tensor:
    return x.clone()


def backward(ctx, grad):
    (total,) = ctx.saved_tensors
    tally_(total, grad * 3)
    return grad * total, None


watched.register_fake(lambda x, total: torch.empty_like(x))
watched.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1])
)

# What the backward mutates, and what the forward returns.
PARTS = {
    "same": lambda t: (t[0] + 0.5,) * 2,
    "view_of_the_output": lambda t: (t[0], t),
    "base_of_the_output": lambda t: (t[0], t[:, 1]),
}


class TestBackwardMutatesOutput(TestCase):
    @parametrize("parts", PARTS)
    @parametrize("backend", ["aot_eager", "inductor"])
    @parametrize("compiled_backward", [False, True])
    def test_equals_eager(self, device, parts, backend, compiled_backward):
        def forward(x):
            mutated, returned = PARTS[parts](torch.stack([x, -x]).detach() + 1)
            return watched(x, mutated), returned

        def run(forward, backward):
            x = torch.arange(2.0, device=device, requires_grad=True)
            y, returned = forward(x)
            before = returned.clone()
            backward(y.sum())
            return before, returned, x.grad

        torch._dynamo.reset()
        compiler, backward = (
            torch.compile(backend=backend, fullgraph=True),
            Tensor.backward,
        )
        if compiled_backward:
            backward = compiled_autograd._enable(compiler)(backward)
        self.assertEqual(
            run(compiler(forward), backward), run(forward, Tensor.backward)
        )

    def test_pin_other_writes_of_a_backward_are_not_functional(self, device):
        def fn(x):
            x.sin().copy_(x)
            return x.cos()

        graph = make_fx(fn, tracing_mode="fake")(torch.ones(2, device=device)).graph
        for node in graph.nodes:
            node.meta["partitioner_tag"] = "must_be_in_backward"
        with self.assertRaisesRegex(AssertionError, "placeholders"):
            assert_functional_graph(graph)


instantiate_device_type_tests(
    TestBackwardMutatesOutput, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
