# Owner(s): ["module: compiled autograd"]

import traceback

from compiled_autograd_utils import CompiledAutogradTestCase, leaf

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


def training(device):
    def job(context):
        x = leaf(device, 1, 2)
        for _ in range(2):
            with context:
                x.sin().sum().backward()
        return x.grad

    return job


class TestDirectCall(CompiledAutogradTestCase):
    def test_no_module_is_called(self, device):
        callers = []

        def backend(gm, inputs):
            def run(*args):
                callers.extend(frame.f_code for frame, _ in traceback.walk_stack(None))
                return gm(*args)

            return run

        self.assertSameAsEager(training(device), backend)
        self.assertTrue(callers)
        self.assertNotIn(torch.nn.Module._call_impl.__code__, callers)

    def test_pin_hooks_of_the_compiled_module_run(self, device):
        calls = []

        def compiler(gm):
            compiled = torch.compile(gm, backend="eager")
            compiled.register_forward_pre_hook(lambda *_: calls.append(None))
            return compiled

        job = training(device)
        expected = job(torch.compiler.compiled_autograd(enabled=False))
        self.assertEqual(job(torch.compiler.compiled_autograd(compiler)), expected)
        self.assertGreaterEqual(len(calls), 2)


instantiate_device_type_tests(TestDirectCall, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
