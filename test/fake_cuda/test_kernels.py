"""The autograd nodes that only CUDA has, with varying lengths."""

from unittest import mock

from fake_gpu import MODE, tensor
from fake_inductor import FakeCudaTestCase, Kernels

import torch
import torch.nn.functional as F
from torch._subclasses import fake_tensor
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


aten = torch.ops.aten


def heads(length):
    packed = tensor(2, length, 3, 4, 16, dtype=torch.bfloat16)
    return packed, packed.permute(2, 0, 3, 1, 4).unbind()


def flash_attention(length):
    x, qkv = heads(length)
    return x, aten._scaled_dot_product_flash_attention(*qkv, 0.1, True)[0]


def efficient_attention(length, dropout=0.1):
    x, qkv = heads(length)
    aligned = tensor(2, 1, length, -(-length // 8) * 8, dtype=x.dtype, grad=False)
    mask = aligned[..., :length].expand(-1, 4, -1, -1)
    results = aten._scaled_dot_product_efficient_attention(*qkv, mask, True, dropout)
    for seed in results[2:]:  # where the real kernel puts them, outside a CUDA graph
        seed.fake_device = torch.device("cpu")
    return x, results[0]


def cudnn_attention(length):
    x, qkv = heads(length)
    return x, aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.1, True)[0]


def cudnn_convolution(length):
    x = tensor(length, 6, 6, 64)
    return x, F.conv2d(x.permute(0, 3, 1, 2), tensor(128, 64, 3, 3))


def cudnn_batch_norm(length):
    x, statistics = tensor(length, 4, 3, 3), [tensor(4, grad=False) for _ in range(2)]
    affine = tensor(4), tensor(4)
    return x, aten.cudnn_batch_norm(x, *affine, *statistics, True, 0.1, 1e-5)[0]


def lstm_cell(length):
    x, biases = tensor(length, 32), (tensor(32), tensor(32))
    return x, aten._thnn_fused_lstm_cell(x, x * 2, tensor(length, 8), *biases)[0]


def layer_norm(length):
    x = tensor(length, 8)
    return x, F.layer_norm(x, [8], tensor(8), tensor(8))


def rms_norm(length):
    x = tensor(length, 8)
    return x, aten._fused_rms_norm(x, [8], tensor(8), 1e-5)[0]


def dropout(length):
    x = tensor(length, 8)
    return x, F.dropout(x / 3, 0.1)


# The kernel that is called, and how many of its first tensors are incoming gradients.
FALLBACKS = {
    flash_attention: ("_scaled_dot_product_flash_attention_backward", 1),
    efficient_attention: ("_scaled_dot_product_efficient_attention_backward", 1),
    cudnn_attention: ("_scaled_dot_product_cudnn_attention_backward", 1),
    cudnn_convolution: ("convolution_backward", 0),
    lstm_cell: ("_thnn_fused_lstm_cell_backward_impl", 0),
}
FUSED = [cudnn_batch_norm, layer_norm, rms_norm, dropout]
LENGTHS = 20, 28, 25, 30


def backward(y, context):
    loss = (y.sin() / 3).sum()
    with context:
        loss.backward()


@instantiate_parametrized_tests
class TestKernels(FakeCudaTestCase):
    @parametrize("forward", FALLBACKS, lambda forward: forward.__name__)
    def test_kernel_gets_eagers_tensors(self, forward):
        name, gradients = FALLBACKS[forward]
        for length in LENGTHS:
            twin, y = forward(length)
            backward(y, eager := Kernels())
            x, y = forward(length)
            backward(y, torch.compiler.compiled_autograd())
            actual, expected = self.kernels.calls.pop(name), eager.calls[name]
            self.assertEqual(actual[gradients:], expected[gradients:])
            self.assertEqual(x.grad.stride(), twin.grad.stride())
            self.assertEqual((x.grad.device, x.grad.dtype), (x.device, x.dtype))
        self.assertCompiled(captures=2, graphs=2)

    @parametrize("forward", FUSED, lambda forward: forward.__name__)
    def test_fused(self, forward):
        for length in LENGTHS:
            self.launches.clear()
            x, y = forward(length)
            backward(y, torch.compiler.compiled_autograd())
            self.assertEqual((x.grad.shape, x.grad.device), (x.shape, x.device))
            self.assertTrue(self.launches)
        self.assertEqual([op for op in self.kernels.calls if "backward" in op], [])
        self.assertCompiled(captures=2, graphs=2)

    @parametrize("batch_first", [False, True])
    def test_cudnn_rnn_is_called_once_as_in_eager(self, batch_first):
        calls = []

        def kernel(mode, op, flat_args, spec, error):
            x, weights, _, _, state, _, output, *_ = spec.unflatten(flat_args)[0]
            calls.append((op, mode is MODE, output.stride()))
            return x * 1, state * 1, x.new_empty(0), [w * 1 for w in weights]

        for enabled in (False, True):
            x, weights = tensor(5, 5, 3), [tensor(3, 3), tensor(3, 3)]
            rest = tensor(18, grad=False), tensor(1, 5, 3, grad=False), None
            options = 1, 3, 0, 1, batch_first, 0.0, True, False, [], None
            y = aten._cudnn_rnn(x.cos(), weights, 2, *rest, *options)[0]
            with mock.patch.object(fake_tensor, "run_fallback_kernel", kernel):
                backward(y, torch.compiler.compiled_autograd(enabled=enabled))
        self.assertEqual(calls, [calls[0]] * 2)
        self.assertCompiled(captures=1, graphs=2)

    @parametrize("rate", [0.0, 0.1])
    def test_seed_stays_on_the_host_with_cuda_graphs(self, rate):
        def to_gpu(x, **kwargs):
            return tensor(dtype=x.dtype, grad=False)

        _, y = efficient_attention(20, rate)
        with (
            torch._inductor.config.patch({"triton.cudagraphs": True}),
            mock.patch.multiple(torch.Tensor, pin_memory=lambda x: x, cuda=to_gpu),
        ):
            backward(y, torch.compiler.compiled_autograd())
        *_, seed, offset = self.kernels.calls[FALLBACKS[efficient_attention][0]]
        expected = ("cpu", "cpu", 0) if rate else ("cuda:0", "cuda:0", 1)
        self.assertEqual((seed.device, offset.device, self.recorded), expected)
        self.assertCompiled(captures=1, graphs=1)
