# Owner(s): ["module: compiled autograd"]

import re
import warnings

from compiled_autograd_utils import CompiledAutogradTestCase, leaf, reentrant

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.compiler import compiled_autograd_report
from torch.testing._internal.common_device_type import instantiate_device_type_tests


def context():
    return torch.compiler.compiled_autograd(COMPILER)


COMPILER = torch.compile(backend="aot_eager")


class TestReport(CompiledAutogradTestCase):
    def test_table(self, device):
        norms, layer = [], torch.nn.LayerNorm(4, device=device)
        weight = layer.weight

        def log_norm(grad):
            norms.append(grad.norm())

        with context(), warnings.catch_warnings(action="ignore"):
            for rows in (2, 2, 3, 4):
                (torch.ones(rows, 4, device=device) * weight).sum().backward()
            weight.register_hook(log_norm)
            for detects in (False, True):
                with torch.autograd.set_detect_anomaly(detects):
                    torch.autograd.grad(weight.sin().sum(), weight)
        report = compiled_autograd_report()
        loop, hooked = report
        self.assertEqual((loop.filename, hooked.lineno), (__file__, loop.lineno + 4))
        self.assertGreater(loop.compile_seconds, 0)
        for i, row in enumerate(report):
            row.filename, row.lineno, row.compile_seconds = "/a/train.py", i, 12.34
        self.assertExpectedInline(
            re.sub(r" \(.*:\d+\)", "", str(report)),
            """\
Backward at  Backwards  Fallbacks  Captures  Compile, s
train.py:0           4          0         3        12.3
  - Captured again: the .grad of the parameter weight, float32[4], went from None to a tensor
  - Captured again: the gradient for MulBackward0 went from float32[2, 4] to float32[3, 4]
train.py:1           2          1         1        12.3
  - Step: the hook log_norm: it changes a Python object
  - Fell back: anomaly detection is on""",
        )

    def test_step_is_listed_for_each_line_that_runs_it(self, device):
        x = leaf(device, 1, 2)
        x.register_hook(lambda grad: torch._dynamo.graph_break())
        with torch.compiler.compiled_autograd():
            torch.autograd.grad(x.sum(), x)
            torch.autograd.grad(x.sum(), x)
        first, second = compiled_autograd_report()
        self.assertEqual((second.captures, second.reasons), (0, first.reasons))
        self.assertRegex(*second.reasons, r"<lambda> \(.*\): it has a graph break")

    def test_nested_backwards_belong_to_the_outer_line(self, device):
        with context():
            reentrant(torch.sin, leaf(device, 1, 2)).sum().backward()
        (row,) = compiled_autograd_report()
        captures = counters["compiled_autograd"]["captures"]
        self.assertEqual((row.backwards, row.captures, captures), (1, 2, 2))
        self.assertEqual(row.reasons[0], "Step: each checkpoint is recomputed eagerly")

    def test_is_a_copy_until_reset(self, device):
        reports = []
        for _ in range(2):
            with context():
                leaf(device, 1).sum().backward()
            reports.append(compiled_autograd_report())
        self.assertEqual([row.backwards for (row,) in reports], [1, 2])
        torch.compiler.reset()
        leaf(device, 1).sum().backward()
        self.assertEqual(len(compiled_autograd_report()), 0)
        self.assertIn("No backward", str(compiled_autograd_report()))


instantiate_device_type_tests(TestReport, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
