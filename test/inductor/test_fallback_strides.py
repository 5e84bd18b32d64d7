# Owner(s): ["module: inductor"]

from kernel_strides_utils import BackwardKernels

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


aten = torch.ops.aten


def with_a_constraint(x):
    """Inductor makes the inputs of this one contiguous."""
    size = x.shape[2:]
    return (aten.upsample_bicubic2d_backward(x * 2, size, x.shape, False),)


def implicit_fallback(x):
    """Inductor has no entry for this one, and lays its inputs out as it likes."""
    return (aten.hardshrink_backward((x * 2).contiguous(), x, 0.5),)


def wrong_meta(x):
    """On the CPU, this one's result is channels-last, and its meta function's is not."""
    x = x.contiguous(memory_format=torch.channels_last)
    return (aten.replication_pad2d_backward(x, x, [0] * 4) + x,)


def padded(x):
    wide = x.repeat(1, 1, 1, 257) * 2
    return (aten.hardshrink_backward(wide, wide, 0.5),)


class TestFallbackStrides(TestCase):
    def strides(self, device, fn, annotation=None):
        x = torch.randn(5, 4, 3, 2, device=device).permute(3, 2, 1, 0)
        gm = make_fx(fn, tracing_mode="fake")(x)
        for node in gm.graph.nodes if annotation else ():
            node.meta["custom"] = annotation
        options = {"fallback_keeps_strides": True, "pad_outputs": True}
        compiled = torch._inductor.compile(gm, [x], options)
        with BackwardKernels() as eager:
            expected = fn(x)
        with BackwardKernels() as inductor:
            self.assertEqual(compiled(x), expected)
        self.assertEqual(len(eager.strides), 1)
        return inductor.strides, eager.strides

    @parametrize(
        "fn",
        [with_a_constraint, implicit_fallback, wrong_meta, padded],
        lambda fn: fn.__name__,
    )
    def test_as_in_eager(self, device, fn):
        self.assertEqual(*self.strides(device, fn))

    def test_annotated_node_is_left_to_its_constraint(self, device):
        strides, _ = self.strides(device, with_a_constraint, {"keep_strides": False})
        self.assertEqual(list(strides.values()), [[[60, 20, 5, 1]]])


instantiate_device_type_tests(TestFallbackStrides, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
