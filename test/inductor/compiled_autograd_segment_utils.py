"""For tests of a backward that is split into segments."""

from compiled_autograd_utils import CompiledAutogradTestCase, OpRecorder

import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.utils import counters


def plain(fn, *args):
    return fn(*args)


def training(device, depth, wrap=plain, lengths=(5,), accumulate=False, width=4):
    def job(context):
        blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width))
            for _ in range(depth)
        ).to(device)
        results = []
        for length in lengths:
            x = torch.randn(length, width, device=device, requires_grad=True)
            for block in blocks:
                x = wrap(block, x).sin()
            with context:
                x.square().sum().backward()
            results += [p.grad.clone() for p in blocks.parameters()]
            if not accumulate:
                blocks.zero_grad()
        return results

    return job


class SegmentsTestCase(CompiledAutogradTestCase):
    def record(self, job, default_compiler=False, **options):
        torch._dynamo.reset()
        recorder = OpRecorder()
        with config.patch(
            compiled_autograd_kwargs_override={"backend": recorder.backend}
        ):
            backend = None if default_compiler else recorder.backend
            self.assertSameAsEager(job, backend, **options)
        self.assertEqual(counters["graph_break"], {})
        return recorder
