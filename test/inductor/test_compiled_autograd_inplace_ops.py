# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import CompiledAutogradTestCase, nonreentrant, reentrant

import torch
from torch import Tensor
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


VIEWS = {
    "whole": lambda t: t,
    "stepped": lambda t: t[::2],
    "column": lambda t: t.t()[1],
}
CHECKPOINTS = {
    "none": lambda fn, x: fn(x),
    "reentrant": reentrant,
    "nonreentrant": nonreentrant,
}


class TestInplaceOps(CompiledAutogradTestCase):
    @parametrize("view", VIEWS)
    @parametrize("checkpoint", CHECKPOINTS)
    def test_equals_the_builtin_op(self, device, view, checkpoint):
        @torch.library.custom_op(
            "inplace_ops_test::mul_", mutates_args={"x"}, tags=torch.Tag.inplace
        )
        def mul_(x: Tensor, y: Tensor) -> Tensor:
            x.data.mul_(y)
            return x

        mul_.register_autograd(
            lambda ctx, grad: tuple(grad * t for t in reversed(ctx.saved_tensors)),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
        # The first run of the job is the eager one.
        ops = iter([Tensor.mul_, mul_])

        def job(context):
            op = next(ops)

            def loss(x):
                hidden = x + 2
                before = hidden.view(-1)
                op(VIEWS[view](hidden), VIEWS[view](x.cos()))
                return (hidden.sin() + before.view(3, 2)).sum()

            x = torch.randn(3, 2, device=device, requires_grad=True)
            value = CHECKPOINTS[checkpoint](loss, x)
            with context:
                value.backward()
            return x.grad

        self.assertSameAsEager(job, fullgraph=True, fallback=False)


instantiate_device_type_tests(TestInplaceOps, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
