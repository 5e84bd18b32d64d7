# Owner(s): ["module: dynamic shapes"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


aten = torch.ops.aten

UPSAMPLES = {
    "upsample_nearest1d": (1,),
    "_upsample_nearest_exact1d": (1,),
    "upsample_nearest3d": (3,),
    "_upsample_nearest_exact3d": (3,),
    "upsample_linear1d": (1, False),
    "upsample_bilinear2d": (2, False),
    "upsample_bicubic2d": (2, False),
    "upsample_trilinear3d": (3, False),
}


class TestResamplingBackwardSizes(TestCase):
    def check(self, fn, make):
        """One trace gives eager's result for other sizes too."""
        gm = make_fx(fn, tracing_mode="symbolic")(*make(6))
        traced = gm.graph.output_node().args[0].meta["val"]
        inputs = make(9)
        self.assertEqual(gm(*inputs), fn(*inputs))
        return [int(s) for s in traced.stride()], list(fn(*make(6)).stride())

    @parametrize("name", UPSAMPLES)
    def test_upsample(self, device, name):
        dims, *options = UPSAMPLES[name]

        def backward(grad, x):
            op = getattr(aten, f"{name}_backward")
            return op(grad, grad.shape[2:], x.shape, *options)

        def make(n):
            grad = torch.randn(2, *[2 * n] * dims, 3, device=device).movedim(-1, 1)
            return grad, torch.randn(2, 3, *[n] * dims, device=device)

        self.assertEqual(*self.check(backward, make))

    @parametrize("align_corners", [False, True])
    @parametrize("dims", [2, 3])
    def test_affine_grid(self, device, dims, align_corners):
        def backward(grad):
            size = 4, 1, *grad.shape[1:-1]
            return aten.affine_grid_generator_backward(grad, size, align_corners)

        def make(n):
            return (torch.randn(4, *range(n, n + dims), dims, device=device).double(),)

        self.check(backward, make)


instantiate_device_type_tests(
    TestResamplingBackwardSizes, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
