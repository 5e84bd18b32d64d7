# Owner(s): ["module: dynamo"]

import types

import torch
from torch._dynamo.eval_frame import reset_code, skip_code
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def shift(t):
    return t + 1


class TestFullgraphSkipped(TestCase):
    @parametrize("kind", ["function", "module"])
    @parametrize("skip_first", [False, True])
    def test_skipped_entry_raises_before_it_runs(self, device, kind, skip_first):
        calls, counter = [], CompileCounter()

        class Model(torch.nn.Module):
            def forward(self, t):
                calls.append(None)
                return shift(t).sin()

        code, x = Model.forward.__code__, torch.ones(2, device=device)
        self.addCleanup(reset_code, code)
        target = Model() if kind == "module" else Model().forward
        # Then no frame of the call under test reaches Dynamo.
        torch.compile(shift, backend=counter)(x)
        if skip_first:
            skip_code(code)
        compiled = torch.compile(target, backend=counter, fullgraph=True)
        skip_code(code)
        with self.assertRaisesRegex(RuntimeError, "Model.forward, because .* skipped"):
            compiled(x)
        self.assertEqual(calls, [])

        with torch.compiler.set_stance("force_eager"):
            self.assertEqual(compiled(x), shift(x).sin())
        reset_code(code)
        self.assertEqual(compiled(x), shift(x).sin())
        self.assertEqual(counter.op_count, 3)

    def test_pin_entry_with_no_tensor_in_sight_is_whole(self, device):
        def fn(holder):
            return shift(holder.value).sin()

        counter = CompileCounter()
        holder = types.SimpleNamespace(value=torch.ones(2, device=device))
        self.assertEqual(
            torch.compile(fn, backend=counter, fullgraph=True)(holder), fn(holder)
        )
        self.assertEqual((counter.frame_count, counter.op_count), (1, 2))

    def test_pin_entry_with_no_tensor_of_its_own_is_not_skipped(self, device):
        def make():
            return torch.ones(2, device=device) + 1

        def entry():
            make()
            print(end="")

        with self.assertRaises(torch._dynamo.exc.Unsupported):
            torch.compile(entry, backend="eager", fullgraph=True)()


instantiate_device_type_tests(TestFullgraphSkipped, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
