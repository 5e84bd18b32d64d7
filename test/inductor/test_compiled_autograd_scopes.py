# Owner(s): ["module: compiled autograd"]

import subprocess
import sys

from compiled_autograd_thread_utils import no_dynamo, on_thread, paused, step

import torch
from torch._dynamo import compiled_autograd as ca, config
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


def with_config(fn):
    """fn, in a function that is compiled with config.compiled_autograd set."""
    with config.patch(compiled_autograd=True):
        return torch.compile(lambda: torch.compiler.disable(fn)(), backend="eager")


class TestScopes(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def test_compiled_function_does_not_turn_it_on_for_other_threads(self, device):
        with paused(lambda pause: with_config(pause)()):
            self.assertFalse(step(device))
            self.assertFalse(ca.compiled_autograd_enabled)

    def test_disable_does_not_turn_it_off_for_other_threads(self, device):
        with ca._enable(no_dynamo), paused(lambda pause: ca._disable()(pause)()):
            self.assertTrue(step(device))

    def test_compiled_function_sets_the_config_while_it_runs(self, device):
        fn = with_config(lambda: (config.compiled_autograd, step(device)))
        self.assertEqual(fn(), (True, True))
        self.assertFalse(config.compiled_autograd)

    def test_region_flag_belongs_to_the_thread(self, device):
        seen = []

        def compiler(gm):
            def run(*args):
                seen.append(ca.in_compiled_autograd_region)
                seen.append(on_thread(lambda: ca.in_compiled_autograd_region))
                return gm(*args)

            return run

        with ca._enable(compiler):
            step(device)
        self.assertEqual(seen, [True, False])

    def test_enable_inside_a_compiled_backward_is_eager(self, device):
        inner = []
        nested = ca._enable(no_dynamo)(lambda: inner.append(step(device)))
        with ca._enable(no_dynamo):
            self.assertTrue(step(device, nested))
        self.assertEqual(inner, [False])

    def test_backward_beside_a_compiled_one_is_eager_and_warns(self, device):
        def other(pause):
            # On the CPU, so that it does not pause a device thread that we need.
            with ca._enable(no_dynamo):
                return step("cpu", pause)

        with paused(other) as future, ca._enable(no_dynamo):
            with self.assertWarnsRegex(UserWarning, "eagerly"):
                self.assertFalse(step(device))
        self.assertTrue(future.result())
        with ca._enable(no_dynamo):
            self.assertTrue(step(device))

    def test_force_eager_applies_inside_the_scope(self, device):
        with ca._enable(no_dynamo):
            with torch.compiler.set_stance("force_eager"):
                self.assertFalse(step(device))
            self.assertTrue(step(device))

    def test_backward_before_the_first_scope_goes_straight_to_cpp(self, device):
        script = """
import torch, torch._dynamo
def is_cpp():
    engine = type(torch.autograd.Variable._execution_engine)
    return engine.run_backward is torch._C._ImperativeEngine.run_backward
print(is_cpp())
with torch._dynamo.compiled_autograd._disable():
    print(is_cpp())
"""
        output = subprocess.check_output([sys.executable, "-c", script], text=True)
        self.assertEqual(output.split(), ["True", "False"])

    def test_pin_enable_covers_the_process_until_reset(self, device):
        with ca._enable(no_dynamo):
            self.assertTrue(on_thread(step, device))
            with config.patch(compiled_autograd=False):
                self.assertTrue(step(device))
            torch._dynamo.reset()
            self.assertFalse(step(device))


instantiate_device_type_tests(TestScopes, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
