# Owner(s): ["module: compiled autograd"]

import contextlib
import tempfile
import unittest

from compiled_autograd_utils import CompiledAutogradTestCase, nonreentrant, reentrant

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._inductor.test_case import run_tests
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCUDA,
)
from torch.testing._internal.common_utils import parametrize


def mlp(device):
    layers = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*layers).to(device)


def grads(model):
    return [p.grad.clone() for p in model.parameters()]


class TestTraining(CompiledAutogradTestCase):
    """What training on a GPU usually has, with the default compiler."""

    @parametrize("batch_first", [False, True])
    @parametrize("kind", ["LSTM", "GRU"])
    def test_rnn(self, device, kind, batch_first):
        def job(context):
            rnn = getattr(nn, kind)(4, 4, 2, batch_first=batch_first).to(device)
            y, _ = rnn(torch.randn(3, 2, 4, device=device))
            with context:
                y.sin().sum().backward()
            return grads(rnn)

        self.assertSameAsEager(job, backend=None, check=True)

    @onlyCUDA
    @parametrize("checkpointed", [False, True])
    @parametrize("name", ["FLASH", "EFFICIENT", "CUDNN"])
    def test_attention_with_dropout(self, device, name, checkpointed):
        def attention(x):
            with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")):
                qkv = x.permute(2, 0, 3, 1, 4)
                return F.scaled_dot_product_attention(*qkv, None, 0.5, is_causal=True)

        def job(context):
            results = []
            for length in (64, 128, 192):
                size, dtype = (2, length, 3, 4, 64), torch.bfloat16
                x = torch.randn(size, dtype=dtype, device=device, requires_grad=True)
                y = nonreentrant(attention, x) if checkpointed else attention(x)
                with context:
                    y.backward(torch.randn_like(y))
                results.append(x.grad)
            return results

        self.precision = 0.05  # the kernels add in no fixed order
        self.assertSameAsEager(job, backend=None, check=True)

    def test_grad_scaler(self, device):
        device_type = torch.device(device).type

        def job(context):
            model, scales = mlp(device), []
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            # The first step overflows, and is skipped.
            scaler = torch.amp.GradScaler(device_type, 2.0**40, backoff_factor=2.0**-36)
            for _ in range(3):
                optimizer.zero_grad()
                with torch.autocast(device_type, torch.float16):
                    y = model(torch.randn(4, 16, device=device))
                with context:
                    scaler.scale(y.float().square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
            self.assertEqual(scales, [16] * 3)
            return list(model.parameters())

        self.precision = 1e-3
        self.assertSameAsEager(job, backend=None, check=True)

    @parametrize("checkpointed", [False, True])
    def test_offload(self, device, checkpointed):
        def job(context):
            model = mlp(device)
            for _ in range(3):
                x = torch.randn(4, 16, device=device, requires_grad=True)
                with torch.autograd.graph.save_on_cpu(pin_memory=device != "cpu"):
                    y = reentrant(model, x) if checkpointed else model(x)
                with context:
                    y.square().sum().backward()
            return grads(model)

        self.assertSameAsEager(job, backend=None)


@unittest.skipUnless(dist.is_available(), "needs torch.distributed")
class TestOneRank(CompiledAutogradTestCase):
    """NCCL has its streams and its callbacks even with one rank."""

    def join(self, device):
        store = dist.FileStore(
            f"{self.enterContext(tempfile.TemporaryDirectory())}/store"
        )
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)

    @parametrize("views", [False, True])
    def test_ddp(self, device, views):
        def job(context):
            model = nn.parallel.DistributedDataParallel(
                mlp(device), bucket_cap_mb=0.001, gradient_as_bucket_view=views
            )
            for sync in (True, False, True):
                with contextlib.nullcontext() if sync else model.no_sync(), context:
                    model(torch.randn(4, 16, device=device)).square().sum().backward()
            return grads(model)

        self.join(device)
        self.assertSameAsEager(job, backend=None, check=True)

    def test_fsdp2(self, device):
        from torch.distributed.fsdp import fully_shard

        def job(context):
            model = mlp(device)
            for module in (*model, model):
                fully_shard(module, mesh=mesh)
            for sync in (True, False, True):
                model.set_requires_gradient_sync(sync)
                loss = model(torch.randn(4, 16, device=device)).square().sum()
                with context:
                    loss.backward()
            return [grad.full_tensor() for grad in grads(model)]

        self.join(device)
        mesh = dist.init_device_mesh(torch.device(device).type, (1,))
        self.assertSameAsEager(job, backend=None)


instantiate_device_type_tests(TestTraining, globals(), only_for=("cpu", "cuda"))
instantiate_device_type_tests(TestOneRank, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
