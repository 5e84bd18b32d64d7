# Owner(s): ["module: compiled autograd"]

import contextlib
import copy

from compiled_autograd_utils import (
    HandWrittenCheckpoint,
    NoGradient,
    nonreentrant,
    reentrant,
)
from two_ranks_utils import Experts, on_two_ranks, train, TwoRanksTestCase

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    subtest,
)


# Two of the layers below.
BUCKET = {"bucket_cap_mb": 160 / 2**20}


class Layers(nn.Module):
    def __init__(self, depth=4, wrap=lambda layer, x: layer(x)):
        super().__init__()
        self.wrap = wrap
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = self.wrap(layer, x).tanh()
        return x


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return all_reduce(grad, "sum", dist.group.WORLD) * 1


class TestDDP(TwoRanksTestCase):
    @parametrize(
        "option",
        [
            "gradient_as_bucket_view",
            "static_graph",
            "find_unused_parameters",
            "init_sync",
        ],
    )
    @on_two_ranks
    def test_option(self, option):
        def job(context):
            model = DDP(Layers(), **BUCKET, **{option: True})
            return train(context, model), train(context, model, 2, zero_grad=False)

        self.assertSameAsEager(job, fullgraph=True)

    @parametrize("option", ["static_graph", "find_unused_parameters"])
    @on_two_ranks
    def test_another_expert_on_each_rank(self, option):
        self.assertSameAsEager(
            lambda c: train(c, DDP(Experts(), **BUCKET, **{option: True}))
        )

    @on_two_ranks
    def test_pin_unused_parameter_is_an_error(self):
        with self.assertRaisesRegex(
            RuntimeError, "Expected to have finished reduction"
        ):
            train(torch.compiler.compiled_autograd(lambda gm: gm), DDP(Experts()))

    @on_two_ranks
    def test_no_sync(self):
        def job(context):
            model = DDP(Layers())
            with model.no_sync():
                local = train(context, model, 2, zero_grad=False)
            return local, train(context, model, 1, zero_grad=False)

        self.assertSameAsEager(job)

    @on_two_ranks
    def test_buckets_are_reduced_during_the_backward(self):
        def job(context):
            layers, progress = Layers(6), []

            def hook(group, bucket):
                progress.append(sum(p.grad is not None for p in layers.parameters()))
                return default_hooks.allreduce_hook(group, bucket)

            model = DDP(layers, **BUCKET)
            model.register_comm_hook(None, hook)
            grads = train(context, model)
            self.assertEqual(progress[-3:], [4, 8, 12])
            return grads

        self.assertSameAsEager(job)

    @on_two_ranks
    def test_power_sgd(self):
        def job(context):
            model = DDP(Layers())
            state = powerSGD_hook.PowerSGDState(
                None, start_powerSGD_iter=2, min_compression_rate=1
            )
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
            return train(context, model, 4)

        self.assertSameAsEager(job)

    @on_two_ranks
    def test_join(self):
        def job(context):
            model = DDP(Layers(), **BUCKET)
            with model.join():
                return train(context, model, 2 + 2 * dist.get_rank())

        self.assertSameAsEager(job)

    @parametrize(
        "wrap",
        [
            subtest(nonreentrant, name="nonreentrant"),
            subtest(reentrant, name="reentrant"),
            subtest(HandWrittenCheckpoint.apply, name="hand_written"),
        ],
    )
    @on_two_ranks
    def test_checkpoints(self, wrap):
        def job(context):
            model = nn.Sequential(Layers(7, wrap), nn.Linear(4, 4))
            return train(context, DDP(model, **BUCKET))

        self.assertSameAsEager(job, regional=True)
        self.assertLessEqual(counters["stats"]["unique_graphs"], 5)

    @on_two_ranks
    def test_hooks_come_before_the_reduction(self):
        def job(context):
            model, seen = DDP(Layers(), **BUCKET), []
            for param in model.parameters():
                param.register_post_accumulate_grad_hook(
                    lambda p: seen.append(p.grad.clamp_(-0.01, 0.01).clone())
                )
            return train(context, model), seen

        self.assertSameAsEager(job)

    @on_two_ranks
    def test_compiled_forward(self):
        def job(context):
            # Dynamo splits the forward at the buckets, and wants none under 1 MB.
            wide = [nn.Linear(4, 2**16), nn.Tanh(), nn.Linear(2**16, 4)]
            model = DDP(nn.Sequential(*wide, Layers()), bucket_cap_mb=1)
            return train(context, torch.compile(model, backend="aot_eager"))

        self.assertSameAsEager(job)

    @parametrize("compiled", [False, True])
    @on_two_ranks
    def test_parameter_without_a_gradient(self, compiled):
        def job(context):
            model = Layers(2, lambda layer, x: x + NoGradient.apply(layer(x)))
            if compiled:
                model.compile(backend="aot_eager")
            return train(context, DDP(model))

        self.assertSameAsEager(job)

    @on_two_ranks
    def test_one_rank_compiles(self):
        """The backward has collectives of its own, between those of the buckets."""

        def job(context):
            model = DDP(
                Layers(6, lambda layer, x: SumOverRanks.apply(layer(x))), **BUCKET
            )
            return train(context, model)

        torch.manual_seed(0)
        expected = job(contextlib.nullcontext())
        for regional in (False, True):
            torch.manual_seed(0)
            options = {
                "enabled": dist.get_rank() == 0,
                "regional": regional,
                "fallback": False,
            }
            compiler = torch.compile(backend="aot_eager")
            self.assertEqual(
                job(torch.compiler.compiled_autograd(compiler, **options)), expected
            )
        self.assertEqual(counters["stats"]["unique_graphs"] > 0, dist.get_rank() == 0)

    @on_two_ranks
    def test_same_graph_with_and_without_ddp(self):
        def job(context):
            first, second, third = Layers(), DDP(Layers()), DDP(Layers())
            third._remove_autograd_hooks()
            models = first, second, copy.deepcopy(second), third, first
            return [train(context, model, 1) for model in models]

        self.assertSameAsEager(job)
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)

    @on_two_ranks
    def test_two_models(self):
        self.assertSameAsEager(
            lambda c: train(c, nn.Sequential(DDP(Layers()), DDP(Layers())))
        )

    @on_two_ranks
    def test_grad_is_not_reduced(self):
        def job(context):
            model = DDP(Layers())
            loss = model(torch.full((1, 4), 1.0 + dist.get_rank())).sum()
            with context:
                local = torch.autograd.grad(
                    loss, list(model.parameters()), retain_graph=True
                )
                loss.backward(inputs=list(model.parameters()))
            return local, [p.grad for p in model.parameters()]

        self.assertSameAsEager(job)

    @on_two_ranks
    def test_pin_enable_refuses(self):
        with self.assertRaisesRegex(
            RuntimeError, "not compatible with C.. DDP Reducer"
        ):
            train(torch._dynamo.compiled_autograd._enable(lambda gm: gm), DDP(Layers()))


instantiate_parametrized_tests(TestDDP)


if __name__ == "__main__":
    run_tests()
