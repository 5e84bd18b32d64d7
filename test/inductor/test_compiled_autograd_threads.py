# Owner(s): ["module: compiled autograd"]

import contextlib
import itertools
import os
import random
import sys
import threading
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import compiled_autograd as ca, config
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


# As an attribute of torch.autograd, this name is a function.
engine = sys.modules["torch.autograd.variable"]


TIMEOUT = 60


def no_dynamo(gm):
    return gm


@torch.compiler.disable
@torch.enable_grad()
def step(device, hook=lambda: None):
    """Runs a backward, checks its gradient, and returns whether it was compiled."""
    x = torch.linspace(0, 1, 3, device=device, requires_grad=True)
    y, compiled = x.sin(), []

    @torch.compiler.disable
    def probe(grad):
        # Only the eager engine keeps track of its node.
        compiled.append(torch._C._current_autograd_node() is None)
        hook()

    y.register_hook(probe)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
    return compiled == [True]


def with_config(fn):
    """fn, in a function that is compiled with config.compiled_autograd set."""
    with config.patch(compiled_autograd=True):
        return torch.compile(lambda: torch.compiler.disable(fn)(), backend="eager")


def on_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result(TIMEOUT)


@contextlib.contextmanager
def paused(fn):
    """Runs fn(pause) on a thread, and the block while that thread is in pause()."""
    reached, released = threading.Event(), threading.Event()

    def pause():
        reached.set()
        released.wait(TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(fn, pause)
        try:
            reached.wait(TIMEOUT)
            yield future
        finally:
            released.set()
        future.result(TIMEOUT)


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

    def test_inner_disable_does_not_end_the_outer(self, device):
        fn = with_config(lambda: step(device))
        with ca._disable():
            with ca._disable():
                pass
            self.assertFalse(fn())
        self.assertTrue(fn())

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

    @parametrize("other_is_compiled", [False, True])
    def test_overlapping_backward_is_eager_and_warns(self, device, other_is_compiled):
        def other(pause):
            # On the CPU, so that it does not pause a device thread that we need.
            with ca._enable(no_dynamo) if other_is_compiled else ca._disable():
                return step("cpu", pause)

        with paused(other) as future, ca._enable(no_dynamo):
            with self.assertWarnsRegex(UserWarning, "eagerly"):
                self.assertFalse(step(device))
        self.assertEqual(future.result(), other_is_compiled)
        with ca._enable(no_dynamo):
            self.assertTrue(step(device))

    def test_force_eager_applies_inside_the_scope(self, device):
        with ca._enable(no_dynamo):
            with torch.compiler.set_stance("force_eager"):
                self.assertFalse(step(device))
            self.assertTrue(step(device))

    def test_forward_with_a_hook_works_after_the_scope(self, device):
        @torch.compile(backend="aot_eager")
        def forward(x):
            y = x.sin()
            y.register_hook(lambda grad: grad * 2)
            return y.sum()

        compiler = torch.compile(backend="eager")
        for context in (ca._enable(compiler), contextlib.nullcontext()):
            x = torch.ones(2, device=device, requires_grad=True)
            with context:
                forward(x).backward()
            self.assertEqual(x.grad, 2 * x.detach().cos())

    def test_pin_enable_covers_the_process_until_reset(self, device):
        with ca._enable(no_dynamo):
            self.assertTrue(on_thread(step, device))
            with config.patch(compiled_autograd=False):
                self.assertTrue(step(device))
            torch._dynamo.reset()
            self.assertFalse(step(device))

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
            list(pool.map(work, range(8)))
        self.assertEqual(engine._threads_in_backward, {})
        self.assertFalse(step(device))
        self.assertTrue(ca._enable(no_dynamo)(step)(device))


class TestInterrupt(TestCase):
    def test_at_each_place_that_can_see_a_signal(self):
        """Python looks for signals as a function starts, and after a call to C."""
        files = ca.dispatch.__file__, engine.__file__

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
            self.assertFalse(engine._switch_lock._is_owned())
            self.assertEqual(engine._threads_in_backward, {})
            self.assertTrue(torch._C._is_multithreading_enabled())
            self.assertFalse(on_thread(step, "cpu"))
            self.assertTrue(compiled_step(step)("cpu"))
        self.assertGreater(place, 10)


@unittest.skipUnless(hasattr(os, "fork"), "needs fork")
class TestFork(TestCase):
    def test_child_forgets_a_backward_on_another_thread(self):
        def child():
            torch._dynamo.reset()  # which takes the lock
            self.assertEqual(engine._threads_in_backward, {})
            self.assertFalse(ca.active_disable_ctx)

        # The lock is held as if a third thread were starting a backward.
        with paused(lambda pause: ca._enable(no_dynamo)(step)("cpu", pause)):
            with engine._switch_lock:
                process = torch.multiprocessing.get_context("fork").Process(
                    target=child
                )
                process.start()
            process.join(TIMEOUT)
            process.kill()
        self.assertEqual(process.exitcode, 0)


instantiate_device_type_tests(TestScopes, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
