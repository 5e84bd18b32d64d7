# Owner(s): ["module: compiled autograd"]

import sys
import weakref

from compiled_autograd_utils import CompiledAutogradTestCase, leaf, nonreentrant

import torch
from torch._dynamo.backward.runtime import executor
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestExecutor(CompiledAutogradTestCase):
    def test_own_calls_do_not_grow_with_the_steps(self, device):
        def own_calls(leaves):
            weights = [leaf(device, 1, 2) for _ in range(leaves)]
            context = torch.compiler.compiled_autograd(lambda gm: gm)
            calls = []

            def note(frame, event, arg):
                if event == "call" and frame.f_code.co_filename == executor.__file__:
                    calls.append(frame.f_code.co_name)

            for profiler in (None, None, note):
                loss = nonreentrant(lambda: sum(weights).sin().sum())
                with context:
                    sys.setprofile(profiler)
                    try:
                        loss.backward()
                    finally:
                        sys.setprofile(None)
            self.assertEqual(weights[-1].grad, 3 * sum(weights).cos())
            return len(calls)

        self.assertGreater(own_calls(2), 0)
        self.assertEqual(own_calls(20), own_calls(2))

    def test_pin_a_gradient_is_dropped_at_its_last_use(self, device):
        def job(context):
            x, seen, alive = leaf(device, 1, 2), [], []

            @torch.compiler.disable
            def watch(grad):
                alive.append([ref() is not None for ref in seen])
                seen.append(weakref.ref(grad.untyped_storage()))

            y = x
            for _ in range(3):
                y = nonreentrant(torch.sin, y)
                y.register_hook(watch)
            with context:
                y.cos().sum().backward()
            return x.grad, alive

        self.assertSameAsEager(job)


instantiate_device_type_tests(TestExecutor, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
