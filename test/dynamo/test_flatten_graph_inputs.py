# Owner(s): ["module: dynamo"]

import sys

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import flatten_graph_inputs
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestFlattenGraphInputs(TestCase):
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_backward_turns_dynamo_off_once(self, device, backend):
        x = torch.randn(4, device=device, requires_grad=True)
        disable = torch._dynamo.disable(lambda: None).__code__
        entered = []

        def note(frame, event, _):
            if event == "call" and frame.f_code is disable:
                entered.append(frame)

        for profiler in (None, note):
            x.grad, loss = None, x.sin().sum()
            with compiled_autograd._enable(torch.compile(backend=backend)):
                sys.setprofile(profiler)
                try:
                    loss.backward()
                finally:
                    sys.setprofile(None)
        self.assertEqual(x.grad, x.cos())
        self.assertEqual(len(entered), 1)

    def test_pin_disabled_graph_is_not_traced(self, device):
        gm = torch.fx.symbolic_trace(lambda xs: xs[0] + xs[1])
        xs = [torch.ones(2, device=device)] * 2
        fn = flatten_graph_inputs(
            gm, [xs], lambda *_: torch._dynamo.disable(lambda flat: flat[0] + flat[1])
        )
        counter = CompileCounter()
        self.assertEqual(torch.compile(lambda: fn(xs), backend=counter)(), xs[0] * 2)
        self.assertEqual(counter.op_count, 0)


instantiate_device_type_tests(
    TestFlattenGraphInputs, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
