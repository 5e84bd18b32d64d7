# Owner(s): ["module: compiled autograd"]

import gc

from compiled_autograd_utils import EnableTestCase, leaf

import torch
from torch._dynamo.utils import get_chromium_event_logger
from torch._guards import compile_context, CompileContext
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class Boxed(torch.autograd.Function):
    boxed_grads_call = True
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grads: grads[0])


class TestFailedCapture(EnableTestCase):
    def fail_a_capture(self, device):
        """Returns the error, whose traceback keeps the capture alive."""
        loss = Boxed.apply(leaf(device, 1, 2)).sum()
        try:
            with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
                loss.backward()
        except RuntimeError as error:
            self.assertIn("boxed_grads_call", str(error))
            return error
        self.fail("it was captured")

    def test_compile_context_ends(self, device):
        error = self.fail_a_capture(device)
        self.assertIsNone(CompileContext.try_get(), error)

    def test_trace_event_ends(self, device):
        error = self.fail_a_capture(device)
        self.assertEqual(get_chromium_event_logger().get_stack(), [], error)

    def test_error_is_freed_during_a_compile(self, device):
        errors = [self.fail_a_capture(device)]
        context = CompileContext(None)
        with compile_context(context):
            errors.clear()
            gc.collect()
            self.assertIs(CompileContext.try_get(), context)


instantiate_device_type_tests(TestFailedCapture, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
