# Owner(s): ["module: dynamo"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.func import grad, jvp, vmap
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Round(torch.autograd.Function):
    """Its gradient is not that of its forward. It saves three kinds of tensor."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output, output.detach() + 1)

    @staticmethod
    def backward(ctx, grad):
        x, y, scale = ctx.saved_tensors
        return grad * (x - y).cos() * scale


class RoundWithRule(Round):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, in_dims, x):
        return RoundWithRule.apply(x), in_dims[0]


def loss(w, function=Round):
    return (function.apply(w * 3) * w).sum()


PROGRAMS = {
    "vmap": lambda w, x: vmap(loss, in_dims=1)(w),
    "vmap_twice": lambda w, x: vmap(vmap(loss))(w),
    "vmap_of_grad": lambda w, x: w * vmap(grad(loss))(x),
    "grad_of_vmap": lambda w, x: w * grad(lambda x: vmap(loss)(x).square().sum())(x),
    "closure_in_vmap": lambda w, x: vmap(lambda x: loss(w) * x)(x),
    "closure_in_grad": lambda w, x: grad(lambda x: (loss(w) * x * x).sum())(x),
    "closure_in_jvp": lambda w, x: jvp(lambda x: loss(w) * x, (x,), (x,))[1],
}


class TestFunctionUnderTransforms(TestCase):
    def check(self, device, program, **options):
        w, x = torch.rand(2, 2, 3, device=device, dtype=torch.double)
        w.requires_grad_()

        def run(program):
            result = program(w, x)
            return result, torch.autograd.grad(result.square().sum(), w)

        self.assertEqual(run(torch.compile(program, **options)), run(program))

    @parametrize("name", PROGRAMS)
    @parametrize("backend", ["eager", "aot_eager"])
    def test_backward_is_used(self, device, name, backend):
        self.check(device, PROGRAMS[name], backend=backend, fullgraph=True)

    @parametrize("name", ["vmap", "vmap_of_grad"])
    def test_dynamic_sizes(self, device, name):
        options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
        self.check(device, PROGRAMS[name], **options)

    def test_function_with_its_own_vmap_rule(self, device):
        def program(w, x):
            return w * vmap(grad(lambda x: loss(x, RoundWithRule)))(x)

        self.check(device, program, backend="aot_eager", fullgraph=True)


instantiate_device_type_tests(
    TestFunctionUnderTransforms, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
