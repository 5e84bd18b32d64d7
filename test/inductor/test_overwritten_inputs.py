# Owner(s): ["module: aotdispatch"]


import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


READS = {
    "derived": lambda x, state: x / (state + 0.5),
    "copy": lambda x, state: x * state.clone(),
    "view": lambda x, state: x / (state.t() + 0.5),
    "checkpoint": lambda x, state: checkpoint(
        torch.mul, x.sin(), state.clone(), use_reentrant=False
    ),
}
BACKENDS = {
    "aot_eager": "aot_eager",
    "inductor": "inductor",
    "write_in_the_epilogue": aot_autograd(
        fw_compiler=boxed_nop, partition_fn=min_cut_rematerialization_partition
    ),
}


class TestOverwrittenInputs(TestCase):
    def check(self, fn, device, backend="aot_eager"):
        def run(fn):
            x = torch.ones(3, 3, device=device, requires_grad=True)
            state = torch.arange(18.0, device=device).view(3, 6)[:, 2:5]
            (fn(x, state) + fn(x * 2, state)).sum().backward()
            return x.grad, state

        self.assertEqual(
            run(torch.compile(fn, backend=backend, fullgraph=True)), run(fn)
        )

    @parametrize("read", READS)
    @parametrize("backend", BACKENDS)
    def test_read_and_then_write(self, device, read, backend):
        def fn(x, state):
            result = READS[read](x, state)
            state.mul_(3)
            return result

        self.check(fn, device, BACKENDS[backend])

    @torch._functorch.config.patch(activation_memory_budget=0.0)
    def test_backward_recomputes_with_the_layout_of_the_input(self, device):
        def fn(x, state):
            state[1:].mul_(3)
            return x * state.clone().cos()

        self.check(fn, device)

    def test_pin_copy_of_a_column(self, device):
        def fn(x, state):
            result = x * state[:, 1].clone()
            state.mul_(3)
            return result

        self.check(fn, device)

    def test_backward_writes_to_the_input_too(self, device):
        class Count(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, state):
                ctx.state = state
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                ctx.state.add_(1)
                return grad, None

        def fn(x, state):
            result = x / (state + 0.5)
            state.mul_(3)
            return Count.apply(result, state)

        def run(fn):
            x = torch.ones(3, device=device, requires_grad=True)
            state = torch.arange(3.0, device=device)
            fn(x, state).sum().backward()
            return x.grad, state

        self.assertEqual(
            run(torch.compile(fn, backend="aot_eager", fullgraph=True)), run(fn)
        )


instantiate_device_type_tests(
    TestOverwrittenInputs, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
