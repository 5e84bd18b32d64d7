# Owner(s): ["module: dynamo"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import EagerAndRecordGraphs
from torch.autograd.function import once_differentiable
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def without_grad(ctx, grad):
    with torch.no_grad():
        return grad * 2


BACKWARDS = {
    "asks": lambda ctx, grad: grad * (2 if torch.is_grad_enabled() else 3),
    "sets": without_grad,
    "applies": lambda ctx, grad: Double.apply(grad),
    "once": once_differentiable(lambda ctx, grad: grad * 2),
}


@instantiate_parametrized_tests
class TestOriginalCall(TestCase):
    def original_call(self, backward, log=None):
        """Returns that of Scale.apply(3, x), and the node's operands."""

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, factor, x):
                if log is not None:
                    log.append(factor)
                return None, x * factor

            @staticmethod
            def backward(ctx, _, grad):
                return None, backward(ctx, grad)

        backend, x = EagerAndRecordGraphs(), torch.ones(2, requires_grad=True)
        torch.compile(lambda x: Scale.apply(3, x)[1], backend=backend, fullgraph=True)(
            x
        )
        hop = torch.ops.higher_order.autograd_function_apply
        (node,) = backend.graphs[0].graph.find_nodes(op="call_function", target=hop)
        return node.meta.get("original_call"), x

    @parametrize("name", BACKWARDS)
    def test_backward_that_uses_grad_mode(self, name):
        call, x = self.original_call(BACKWARDS[name])
        (result,) = call(x)
        self.assertEqual(result, 3 * x)
        self.assertEqual(result.grad_fn.name(), "ScaleBackward")

    def test_pin_other_backward(self):
        self.assertIsNone(self.original_call(lambda ctx, grad: grad * 2)[0])

    def test_side_effect_is_not_repeated(self):
        log = []
        call, x = self.original_call(without_grad, log)
        with self.assertRaisesRegex(NotImplementedError, "Scale.backward depends"):
            call(x)
        self.assertEqual(log, [3])


if __name__ == "__main__":
    run_tests()
