# Owner(s): ["module: compiled autograd"]

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._inductor.test_case import run_tests, TestCase
from torch.compiler import nested_compile_region
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("regions_test::sin", mutates_args=())
def sin(x: Tensor, buffer: Tensor) -> Tensor:
    return x.sin()


@torch.library.custom_op("regions_test::write_cos_", mutates_args=["out"])
def write_cos_(x: Tensor, out: Tensor) -> None:
    out.copy_(x.cos())


def backward(ctx, grad):
    x, buffer = ctx.saved_tensors
    write_cos_(x, buffer)
    return grad * buffer, None


sin.register_fake(lambda x, buffer: torch.empty_like(x))
sin.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)

plain = nested_compile_region(lambda x, w: (x * w).sin())
other = nested_compile_region(lambda x, w: (x + w).tanh())
passes_its_gradient_on = nested_compile_region(lambda x, w: x + w)
mutating = nested_compile_region(lambda x, buffer: sin(x, buffer) * 2)

MODELS = {
    "plain": lambda x, w, b, c: plain(plain(x, w), w),
    "aliasing": lambda x, w, b, c: passes_its_gradient_on(
        passes_its_gradient_on(x * x, w).sin(), w
    ),
    "mutating": lambda x, w, b, c: mutating(mutating(x * w, b), c),
    "mutating_cond": lambda x, w, b, c: torch.cond(
        x.sum() > 0, lambda t, u: sin(t, u), lambda t, u: -t, (x * w, b)
    ),
}


class TestRegionsInBackward(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def check(self, device, models, backend, forward_backend=None, sizes=(4,)):
        def run(size, compiler, backward):
            x, w = (
                torch.linspace(0, n, size, device=device, requires_grad=True)
                for n in (1, 2)
            )
            buffers = [torch.zeros(size, device=device) for _ in range(2)]
            y = x
            for model in models:
                y = compiler(model)(y, w, *buffers)
            backward(y.sum())
            return x.grad, w.grad, buffers

        forward = torch.compile(backend=forward_backend or backend, fullgraph=True)
        context = compiled_autograd._enable(
            torch.compile(backend=backend, fullgraph=True)
        )
        for size in sizes:
            self.assertEqual(
                run(size, forward, context(Tensor.backward)),
                run(size, lambda fn: fn, Tensor.backward),
            )

    @parametrize("model", MODELS)
    def test_aot_eager(self, device, model):
        self.check(device, [MODELS[model]], "aot_eager", sizes=(4, 5))

    @parametrize("model", ["plain", "mutating"])
    def test_inductor(self, device, model):
        self.check(device, [MODELS[model]], "inductor")

    def test_regions_of_two_forwards_stay_apart(self, device):
        models = [MODELS["plain"], lambda x, w, b, c: other(other(x, w), w)]
        self.check(device, models, "aot_eager")

    def test_compiled_once(self, device):
        backend = AotEagerAndRecordGraphs()
        self.check(device, [MODELS["plain"]], backend, "aot_eager")
        (gm,) = backend.fw_graphs
        invoke_subgraph = torch.ops.higher_order.invoke_subgraph
        calls = gm.graph.find_nodes(op="call_function", target=invoke_subgraph)
        self.assertEqual(len(calls), 2)
        self.assertEqual(len({call.args[0].target for call in calls}), 1)


instantiate_device_type_tests(
    TestRegionsInBackward, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
