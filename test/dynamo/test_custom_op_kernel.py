# Owner(s): ["module: custom-operators"]

import inspect

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestCustomOpKernel(TestCase):
    def define(self, note):
        @torch.library.custom_op("kernel_test::op", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            note()
            return x + 1

        return op

    def test_eager_call_does_not_disable_dynamo(self, device):
        disable = torch._dynamo.disable(lambda: None).__code__
        callers = []
        op = self.define(
            lambda: callers.extend(info.frame.f_code for info in inspect.stack(0))
        )
        x = torch.ones(2, device=device)
        self.assertEqual(op(x), x + 1)
        self.assertNotIn(disable, callers)

    def test_pin_body_is_hidden_from_dynamo(self, device):
        callbacks = []
        op = self.define(lambda: callbacks.append(get_eval_frame_callback()))
        # Dynamo skips the caller's frame, and stays on for those below it.
        skipped = torch._dynamo.disable(lambda x: op(x), recursive=False)
        torch.compile(lambda x: skipped(x), backend="eager")(
            torch.ones(2, device=device)
        )
        self.assertEqual(callbacks, [None])


instantiate_device_type_tests(TestCustomOpKernel, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
