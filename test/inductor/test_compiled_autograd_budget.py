# Owner(s): ["module: compiled autograd"]

import warnings
from unittest import mock

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf, reentrant

import torch
from torch import nn
from torch._dynamo.backward.engine.snapshot import leaves_of
from torch._dynamo.backward.graph.order import reachable
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.logging_utils import logs_to_string


LIMIT, BAR = 5, 32


def uncompiled(**options):
    return torch.compiler.compiled_autograd(lambda gm: gm, **options)


def training(device, model, settings):
    def job(context):
        x = leaf(device, 0.1, 0.3)
        for setting in settings:
            with context:
                model(x, setting).sum().backward()
        return x.grad

    return job


def clamp(x, step):
    return x.clamp(max=0.5 - step / 100)


def chain(x, length):
    for _ in range(length):
        x = x.sin()
    return x


class TestBudget(FallbackTestCase):
    def assertCaptures(self, count):
        self.assertEqual(counters["compiled_autograd"]["captures"], count)

    def test_number_that_keeps_changing(self, device):
        job = training(device, clamp, range(LIMIT + 5))
        self.assertFallsBack(job, "the max of ClampBackward1 went", 5, uncompiled())
        self.assertCaptures(LIMIT)

    def test_earlier_captures_are_still_used(self, device):
        job = training(device, clamp, [*range(LIMIT + 1), 2, 3, 4])
        self.assertFallsBack(job, "capture_limit", 1, uncompiled())

    def test_lookups_stop(self, device):
        """Each one would add to the engine's cache."""
        engine = torch._C._dynamo.compiled_autograd
        with mock.patch.object(
            engine, "set_autograd_compiler", wraps=engine.set_autograd_compiler
        ) as switch:
            job = training(device, clamp, range(500))
            self.assertFallsBack(job, "keeps changing", 500 - LIMIT, uncompiled())
        # Each capture enters the engine twice. See Note [Previewing the hooks]
        lookups = sum(call.args[0] is not None for call in switch.call_args_list)
        self.assertLessEqual(lookups, 3 * LIMIT + 3)

    def test_graph_earns_its_capture_and_the_bar_rises(self, device):
        settings = [*range(1, LIMIT + 1), *[20] * 50, *[21] * 150]
        waits = (BAR - 1) + (4 * BAR - 1)
        job = training(device, chain, settings)
        self.assertFallsBack(job, "keeps changing", waits, uncompiled())
        self.assertCaptures(LIMIT + 2)

    def test_repaid_captures_make_room(self, device):
        phases = [step for step in range(LIMIT + 2) for _ in range(600)]
        training(device, clamp, phases)(uncompiled(fallback=False))

    def test_new_tensors_do_not_escape(self, device):
        for length in range(1, 20):
            with warnings.catch_warnings(action="ignore"), uncompiled():
                chain(leaf(device, 1), length).sum().backward()
        self.assertCaptures(LIMIT)

    def test_steady_model_after_an_unsteady_one(self, device):
        with warnings.catch_warnings(action="ignore"):
            training(device, clamp, range(300))(uncompiled())
        with self.assertWarnsRegex(UserWarning, "earlier graphs kept changing"):
            training(device, chain, [1] * 200)(uncompiled())
        counters.clear()
        training(device, chain, [1] * 10)(uncompiled())
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    def test_stages_of_a_pipeline(self, device):
        stages = [nn.Linear(4, 4, device=device) for _ in range(2 * LIMIT)]
        for batch in (2, 2, 3):
            for depth, stage in enumerate(stages):
                x = torch.randn(batch, 4, device=device, requires_grad=True)
                with uncompiled(fallback=False):
                    chain(stage(x), depth).sum().backward()
        self.assertCaptures(3 * len(stages))

    def test_gan_with_accumulation_and_varying_sizes(self, device):
        generator, critic = (nn.Linear(4, 4, device=device) for _ in range(2))
        for batches in ((2, 3), (4, 5), (6, 7)):
            critic.zero_grad()
            for batch in batches:
                x = torch.randn(batch, 4, device=device)
                with uncompiled(fallback=False):
                    critic(x).sigmoid().sum().backward()
                    critic(generator(x).detach()).tanh().sum().backward()
            generator.zero_grad()
            for batch in batches:
                with uncompiled(fallback=False):
                    critic(generator(x[:batch])).sum().backward()
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)

    def test_parameters_can_be_swapped(self, device):
        layer = nn.Linear(2, 2, device=device)
        leaves = leaves_of(reachable([layer(leaf(device, 1, 2))]), nn.Parameter)
        self.assertEqual(len(leaves), 2)
        other = nn.Parameter(torch.ones(2, device=device))
        torch.utils.swap_tensors(layer.bias, other)
        self.assertEqual(layer.bias.tolist(), [1, 1])

    def test_total_is_bounded(self, device):
        job = training(device, chain, [1, 2, 3, 3])
        with torch._dynamo.config.patch(accumulated_recompile_limit=2):
            self.assertFallsBack(job, "accumulated_recompile_limit", 2, uncompiled())

    def test_blocks_of_one_backward_count_once(self, device):
        def model(x, _):
            for block in range(4):
                x = reentrant(
                    lambda t, block=block: chain(clamp(t, block), block // 3), x
                )
            return x

        with torch._dynamo.config.patch(compiled_autograd_capture_limit=2):
            self.assertSameAsEager(training(device, model, range(3)), backend="eager")

    def test_refused(self, device):
        with self.assertRaisesRegex(RuntimeError, "fallback=False.*ClampBackward1"):
            training(device, clamp, range(LIMIT + 1))(uncompiled(fallback=False))

    def test_reasons_are_logged(self, device):
        stream, logged = logs_to_string(
            "torch._dynamo.backward.engine.run", "recompiles"
        )
        with logged():
            training(device, clamp, [0, 0, 0, 25])(uncompiled())
            training(device, chain, [1])(uncompiled())
        grad, bound, nodes = stream.getvalue().splitlines()
        self.assertRegex(grad, r"budget.py:\d+ again: the .grad of .* None to a tensor")
        self.assertIn("the max of ClampBackward1 went from 0.5 to 0.25", bound)
        self.assertIn("SinBackward0 where an earlier graph had ClampBackward1", nodes)


instantiate_device_type_tests(TestBudget, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
