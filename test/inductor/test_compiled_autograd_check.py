# Owner(s): ["module: compiled autograd"]

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_segment_utils import training
from compiled_autograd_utils import leaf, nonreentrant

import torch
from torch import nn
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def cos_as(wrong, is_affected=lambda inputs: True):
    """A backend that gets the backward of sin wrong."""

    def compiler(gm, inputs):
        for node in gm.graph.nodes if is_affected(inputs) else ():
            if node.target is torch.ops.aten.cos.default:
                node.target = wrong
        gm.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(gm)

    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=compiler, keep_inference_input_mutations=True
    )
    return torch.compile(backend=backend)


def checked(compiler, **options):
    return torch.compiler.compiled_autograd(compiler, check=True, **options)


class TestCheck(FallbackTestCase):
    @parametrize("wrong", ["sin", "log"])
    @parametrize("accumulate", [False, True])
    def test_wrong_kernel(self, device, accumulate, wrong):
        job = training(device, 3, nonreentrant, (5, 5), accumulate)
        context = checked(cos_as(getattr(torch.ops.aten, wrong).default))
        torch.manual_seed(0)
        expected = job(torch.enable_grad())
        torch.manual_seed(0)
        with self.assertWarnsRegex(UserWarning, "check=True found.*SinBackward0"):
            self.assertEqual(job(context), expected)

    def test_grad_stays_a_view_of_its_bucket(self, device):
        def job(context):
            x, bucket = leaf(device, 1, 2), torch.ones(4, device=device)
            x.grad = bucket[1:3]
            for _ in range(4):
                with context:
                    x.sin().sum().backward()
            return bucket

        context = checked(cos_as(torch.ops.aten.sin.default))
        self.assertFallsBack(job, "SumBackward0, SinBackward0 gives", 4, context)

    def test_recompile_is_checked(self, device):
        def job(context):
            grads = []
            for step in range(5):
                x = torch.randn(3, 3, device=device)
                x = (x.t() if step > 2 else x).requires_grad_()
                with context:
                    grads += torch.autograd.grad(x.sin().sum(), x)
            return grads

        def is_transposed(inputs):
            return any(torch.is_tensor(t) and t.stride() == (1, 3) for t in inputs)

        context = checked(cos_as(torch.ops.aten.sin.default, is_transposed))
        self.assertFallsBack(job, "check=True found", 2, context)

    def test_raises_without_fallback(self, device):
        context = checked(cos_as(torch.ops.aten.sin.default), fallback=False)
        with self.assertRaisesRegex(RuntimeError, "check=True found"), context:
            leaf(device, 1, 2).sin().sum().backward()

    @parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_rounding_is_no_mismatch(self, device, dtype):
        layers = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 64)
        model = nn.Sequential(*layers).to(device, dtype)
        for _ in range(2):
            model.zero_grad()
            y = model(torch.randn(512, 64, device=device, dtype=dtype))
            with checked(None, fallback=False):
                y.log_softmax(1)[:, 0].sum().backward()
        report = torch.compiler.compiled_autograd_report()
        ((compiled, uncompiled),) = report[0].timings.values()
        self.assertGreater(min(compiled, uncompiled), 0)
        self.assertIn("Compiled, ms  Uncompiled, ms", str(report))

    @parametrize("is_compiled", [False, True])
    def test_nothing_runs_twice(self, device, is_compiled):
        calls = []

        @torch.library.custom_op("_test_check::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            calls.append(1)
            return x * 2

        double.register_fake(torch.empty_like)
        double.register_autograd(lambda ctx, grad: double(grad))

        def job(context):
            calls.clear()
            x, count = leaf(device, 1, 2), torch.zeros((), device=device)
            x.register_hook(lambda grad: grad + torch.rand_like(grad) * count.add_(1))
            compiler = torch.compile(backend="aot_eager", disable=not is_compiled)
            forward = compiler(lambda x: double(x.sin()).sin().sum())
            for _ in range(3):
                loss = forward(x)
                with context:
                    loss.backward()
            return x.grad, count, len(calls), torch.rand(1, device=device)

        self.assertSameAsEager(job, fullgraph=True, check=True)


instantiate_device_type_tests(TestCheck, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
