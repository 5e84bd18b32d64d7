# Owner(s): ["module: compiled autograd"]

import contextlib

from compiled_autograd_utils import CompiledAutogradTestCase, nonreentrant, reentrant
from two_ranks_utils import on_two_ranks, TwoRanksTestCase

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.test_case import run_tests
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


WIDTH = 64


class Tied(nn.Module):
    """Its table is both its first layer and its last."""

    def __init__(self, depth=4, wrap=lambda block, x: block(x), dtype=torch.float64):
        super().__init__()
        self.wrap, self.table = wrap, nn.Embedding(2 * WIDTH, WIDTH, dtype=dtype)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH, dtype=dtype), nn.Tanh())
            for _ in range(depth)
        )

    def forward(self, length=4):
        x = self.table(torch.arange(length, device=self.table.weight.device) % 3)
        for block in self.blocks:
            x = self.wrap(block, x)
        return F.linear(x, self.table.weight).sin().mean()


class Shared(Tied):
    def __init__(self):
        super().__init__(1)
        self.blocks.extend([self.blocks[0]] * 5)


def weights_allocated(backward):
    """Returns how many times WIDTH by WIDTH doubles the large allocations add up to."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as p:
        backward()
    events = p.kineto_results.events()
    sizes = (event.nbytes() for event in events if event.name() == "[memory]")
    return sum(size // (8 * WIDTH**2) for size in sizes if size > 0)


class TestAccumulate(CompiledAutogradTestCase):
    def accumulate(self, make, lengths=(4, 4, 4), **options):
        """Returns weights_allocated() for the last backward."""
        counts = []

        def job(context):
            model = make()
            for length in lengths:
                loss = model(length)
                with context:
                    counts.append(weights_allocated(loss.backward))
            return [p.grad for p in model.parameters()]

        self.assertSameAsEager(job, None, **{"regional": True, **options})
        return counts[-1]

    def test_tied_weight_across_segments(self, device):
        self.assertEqual(self.accumulate(lambda: Tied().to(device)), 0)

    def test_hook_after_the_last_term(self, device):
        def make():
            model = Tied().to(device)
            model.table.weight.register_post_accumulate_grad_hook(
                lambda weight: (weight.grad.mul_(0.5), None)[1]
            )
            return model

        self.assertEqual(self.accumulate(make), 0)

    def test_pin_check(self, device):
        self.accumulate(lambda: Shared().to(device), check=True)

    def test_varying_lengths(self, device):
        self.assertEqual(self.accumulate(lambda: Tied().to(device), (4, 5, 6, 7)), 0)

    def test_compiled_blocks(self, device):
        def make():
            model = Tied().to(device)
            for block in model.blocks:
                block.compile()
            return model

        self.assertEqual(self.accumulate(make), 0)

    def test_block_that_is_used_many_times(self, device):
        self.assertEqual(self.accumulate(lambda: Shared().to(device)), 0)

    @parametrize(
        "wrap", [nonreentrant, reentrant], lambda w: f"reentrant_{w is reentrant}"
    )
    def test_pin_checkpoints_leave_only_the_tied_term(self, device, wrap):
        self.assertEqual(self.accumulate(lambda: Tied(2, wrap).to(device)), 2)

    @parametrize("reader", ["hook", "leaf hook", "saved", "saved view"])
    def test_pin_reader_sees_what_it_sees_in_eager(self, device, reader):
        def job(context):
            seen, model = [], Tied().to(device)
            weight = model.table.weight
            weight.grad = torch.ones_like(weight)

            def wrap(block, x):
                if reader == "hook":
                    x.register_hook(lambda _: seen.append(weight.grad.clone()))
                elif reader == "saved":
                    x = (x[0] * weight.grad).mean(0) + x
                elif reader == "saved view":
                    x = x * weight.grad[5]
                return block(x)

            if reader == "leaf hook":
                weight.register_hook(lambda grad: seen.append(grad.clone()))
            model.wrap = wrap
            for _ in range(2):
                with context:
                    model().backward()
            return seen, [p.grad for p in model.parameters()]

        self.assertSameAsEager(job, regional=True)

    def test_pin_terms_in_16_bits_are_summed_first(self, device):
        def job(context):
            x = torch.ones(4, device=device, dtype=torch.bfloat16, requires_grad=True)
            x.grad = torch.full_like(x, 512)
            with context:
                sum((x * 1).sum() for _ in range(64)).backward()
            return x.grad

        self.assertSameAsEager(job, regional=True)


class TestDDP(TwoRanksTestCase):
    @on_two_ranks
    def test_no_sync_and_bucket_views(self):
        counts = []

        def job(context):
            model = DDP(Tied(), gradient_as_bucket_view=True, bucket_cap_mb=0.07)
            for index in range(6):
                with model.no_sync() if index % 2 == 0 else contextlib.nullcontext():
                    loss = model(4 + torch.distributed.get_rank())
                    with context:
                        counts.append(weights_allocated(loss.backward))
            return [p.grad for p in model.parameters()]

        self.assertSameAsEager(job, None, regional=True)
        self.assertEqual(counts[-2:], [0, 0])


instantiate_device_type_tests(TestAccumulate, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
