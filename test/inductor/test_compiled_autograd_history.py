# Owner(s): ["module: compiled autograd"]

from unittest import mock

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf, reentrant

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.logging_utils import logs_to_string


LIMIT = 12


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


class TestHistory(FallbackTestCase):
    def assertCaptures(self, count):
        self.assertEqual(counters["compiled_autograd"]["captures"], count)

    def test_number_that_keeps_changing(self, device):
        job = training(device, clamp, range(LIMIT + 5))
        self.assertFallsBack(job, "the max of ClampBackward1 went", 5, uncompiled())
        self.assertCaptures(LIMIT)

    def test_earlier_captures_are_still_used(self, device):
        job = training(device, clamp, [*range(LIMIT + 1), 3, 4, 5])
        self.assertFallsBack(job, "capture_limit", 1, uncompiled())

    def test_lookups_stop(self, device):
        """Each one would add to the engine's cache."""
        training(device, clamp, range(LIMIT + 40))(uncompiled())
        engine = torch._C._dynamo.compiled_autograd
        with mock.patch.object(
            engine, "set_autograd_compiler", wraps=engine.set_autograd_compiler
        ) as switch:
            training(device, clamp, range(100, 120))(uncompiled())
            self.assertFalse(any(call.args[0] for call in switch.call_args_list))
            training(device, chain, [1])(uncompiled())
        self.assertCaptures(LIMIT + 1)

    def test_graphs_that_never_repeat(self, device):
        job = training(device, chain, [*range(1, LIMIT + 4), LIMIT + 3, LIMIT + 3])
        self.assertFallsBack(job, "never came again", 3, uncompiled())
        self.assertCaptures(LIMIT + 1)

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
            "torch._dynamo.backward.engine.history", "recompiles"
        )
        with logged():
            training(device, clamp, [0, 0, 0, 25])(uncompiled())
            training(device, chain, [1])(uncompiled())
        grad, bound, nodes = stream.getvalue().splitlines()
        self.assertRegex(
            grad, r"history.py:\d+ again: the .grad of .* None to a tensor"
        )
        self.assertIn("the max of ClampBackward1 went from 0.5 to 0.25", bound)
        self.assertIn("SinBackward0 where the last new graph had ClampBackward1", nodes)


instantiate_device_type_tests(TestHistory, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
