# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import leaf

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class BoxedSquare(torch.autograd.Function):
    boxed_grads_call = True

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grads):
        return grads[0] * 2 * ctx.saved_tensors[0]


class TestDeferredErrors(TestCase):
    def test_graph_can_still_run_eagerly(self, device):
        x = leaf(device, 1, 2)
        loss = BoxedSquare.apply(x.sin()).sum()
        with self.assertRaisesRegex(RuntimeError, "boxed_grads_call"):
            with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
                loss.backward()
        self.assertIsNone(x.grad)
        loss.backward()
        self.assertIs(type(x.grad), torch.Tensor)
        self.assertEqual(x.grad, (2 * x).sin())


instantiate_device_type_tests(TestDeferredErrors, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
