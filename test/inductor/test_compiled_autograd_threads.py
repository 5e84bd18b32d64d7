# Owner(s): ["module: compiled autograd"]

import itertools
import os
import random
import sys
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor

from compiled_autograd_thread_utils import no_dynamo, on_thread, paused, step, TIMEOUT

import torch
from torch._dynamo import compiled_autograd as ca
from torch._dynamo.backward import scope
from torch._dynamo.backward.engine import run, switch
from torch._dynamo.test_case import run_tests, TestCase
from torch.autograd.variable import _ExecutionEngine
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestThreads(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def test_backward_beside_an_eager_one_is_eager_and_warns(self, device):
        def other(pause):
            # On the CPU, so that it does not pause a device thread that we need.
            with ca._disable():
                return step("cpu", pause)

        with paused(other) as future, ca._enable(no_dynamo):
            with self.assertWarnsRegex(UserWarning, "eagerly"):
                self.assertFalse(step(device))
        self.assertFalse(future.result())
        with ca._enable(no_dynamo):
            self.assertTrue(step(device))

    def test_backward_from_before_the_first_scope_is_seen(self, device):
        engine = torch.autograd.Variable._execution_engine
        engine.__class__ = _ExecutionEngine  # as in a new process
        with paused(lambda pause: step("cpu", pause)), ca._enable(no_dynamo):
            with self.assertWarnsRegex(UserWarning, "eagerly"):
                self.assertFalse(step(device))
        with ca._enable(no_dynamo):
            self.assertTrue(step(device))

    def test_stress(self, device):
        # The full run is COMPILED_AUTOGRAD_STRESS_STEPS=100000.
        steps = int(os.getenv("COMPILED_AUTOGRAD_STRESS_STEPS", "2000"))

        def fail():
            raise ValueError("on purpose")

        def work(seed):
            rng, compiled = random.Random(seed), 0
            for _ in range(steps // 8):
                wanted = rng.random() < 0.5
                hook = rng.choice([fail, lambda: None, lambda: step(device)])
                with ca._enable(no_dynamo) if wanted else ca._disable():
                    try:
                        result = step(device, hook)
                    except ValueError:
                        self.assertIs(hook, fail)
                        continue
                self.assertTrue(hook is not fail and (wanted or not result))
                compiled += result
            return compiled

        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        with warnings.catch_warnings(), ThreadPoolExecutor(8) as pool:
            warnings.filterwarnings("ignore", ".*eagerly")
            # Among eight threads, a backward nearly always overlaps another and runs
            # eagerly. Among two, compiled and eager ones alternate.
            compiled = {n: sum(pool.map(work, range(n))) for n in (2, 3, 8)}
        self.assertGreater(compiled[2], 0)
        self.assertEqual(switch.threads_in_backward, {})
        self.assertFalse(step(device))
        self.assertTrue(ca._enable(no_dynamo)(step)(device))


class TestInterrupt(TestCase):
    def test_at_each_place_that_can_see_a_signal(self):
        """Python looks for signals as a function starts, and after a call to C."""
        files = run.__file__, scope.__file__, switch.__file__

        def interrupted_at(place):
            places = itertools.count()

            def profile(frame, event, arg):
                is_ours = frame.f_code.co_filename in files
                if is_ours and event in ("call", "c_return") and next(places) == place:
                    raise KeyboardInterrupt

            with ca._enable(no_dynamo):
                loss = torch.ones(3, requires_grad=True).sin().sum()
                try:
                    sys.setprofile(profile)
                    loss.backward()
                except KeyboardInterrupt:
                    return True
                finally:
                    sys.setprofile(None)
            return False

        compiled_step = ca._enable(no_dynamo)
        self.assertFalse(interrupted_at(-1))  # captures
        for place in itertools.count():
            if not interrupted_at(place):
                break
            self.assertFalse(switch.lock._is_owned())
            self.assertEqual(switch.threads_in_backward, {})
            self.assertTrue(torch._C._is_multithreading_enabled())
            self.assertFalse(on_thread(step, "cpu"))
            self.assertTrue(compiled_step(step)("cpu"))
        self.assertGreater(place, 10)


@unittest.skipUnless(hasattr(os, "fork"), "needs fork")
class TestFork(TestCase):
    def test_child_forgets_a_backward_on_another_thread(self):
        def child():
            torch._dynamo.reset()  # which takes the lock
            self.assertEqual(switch.threads_in_backward, {})
            self.assertFalse(ca.active_disable_ctx)

        # The lock is held as if a third thread were starting a backward.
        with paused(lambda pause: ca._enable(no_dynamo)(step)("cpu", pause)):
            with switch.lock:
                process = torch.multiprocessing.get_context("fork").Process(
                    target=child
                )
                process.start()
            process.join(TIMEOUT)
            process.kill()
        self.assertEqual(process.exitcode, 0)


instantiate_device_type_tests(TestThreads, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
