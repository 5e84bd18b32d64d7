# Owner(s): ["module: compiled autograd"]

import contextlib

from two_ranks_utils import Experts, on_two_ranks, train, TwoRanksTestCase

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP


class TestPythonReducer(TwoRanksTestCase):
    def check(self, job, enable=False):
        """job(context) gives the same as it does in eager with the default reducer."""
        torch.manual_seed(0)
        expected = job(contextlib.nullcontext())
        compiler = torch.compile(backend="aot_eager")
        torch.manual_seed(0)
        with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
            if enable:
                with torch._dynamo.compiled_autograd._enable(compiler):
                    actual = job(contextlib.nullcontext())
            else:
                actual = job(torch.compiler.compiled_autograd(compiler))
        self.assertEqual(actual, expected)
        self.assertGreater(counters["stats"]["unique_graphs"], 0)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    def with_hook(self, state, hook):
        def job(context):
            model = DDP(nn.Linear(4, 4))
            model.register_comm_hook(state(), hook)
            return train(context, model, 4)

        return job

    @on_two_ranks
    def test_unused_parameters(self):
        for enable in (False, True):
            self.check(
                lambda c: train(c, DDP(Experts(), find_unused_parameters=True)), enable
            )

    @on_two_ranks
    def test_static_graph(self):
        self.check(lambda context: train(context, DDP(Experts(), static_graph=True)))

    @on_two_ranks
    def test_power_sgd(self):
        def state():
            return powerSGD_hook.PowerSGDState(
                None, start_powerSGD_iter=2, min_compression_rate=1
            )

        self.check(self.with_hook(state, powerSGD_hook.powerSGD_hook))

    @on_two_ranks
    def test_hook_that_takes_a_bucket(self):
        def hook(group, bucket):
            return default_hooks.allreduce_hook(group, bucket)

        self.check(self.with_hook(lambda: None, hook))

    @on_two_ranks
    def test_join(self):
        def job(context):
            model = DDP(nn.Linear(4, 4))
            with model.join():
                self.assertFalse(model._use_python_reducer)  # or it would hang
                return train(context, model, 1 + dist.get_rank())

        self.check(job)

    @on_two_ranks
    def test_untraced_hook_is_waited_for(self):
        def hook(futures, bucket: tuple[torch.Tensor, torch.Tensor]):
            grad, _ = bucket
            futures.append(torch.futures.Future())
            futures[-1].set_exception(ValueError("from the future"))
            return futures[-1]

        with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
            with self.assertRaisesRegex(ValueError, "from the future"):
                self.with_hook(list, hook)(contextlib.nullcontext())

    @on_two_ranks
    def test_annotation_tells_the_kind_of_a_hook(self):
        def takes_a_tuple(_, bucket: tuple):
            pass

        def takes_a_bucket(_, bucket):
            return max(bucket, 8)

        for hook in (takes_a_tuple, takes_a_bucket, default_hooks.fp16_compress_hook):
            with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
                model = DDP(nn.Linear(4, 4))
            model.register_comm_hook(None, hook)
            self.assertEqual(model._use_python_reducer, hook is not takes_a_bucket)
        with self.assertRaisesRegex(ValueError, "should be dist.GradBucket"):
            DDP(nn.Linear(4, 4)).register_comm_hook(None, takes_a_tuple)


if __name__ == "__main__":
    run_tests()
