# Owner(s): ["module: compiled autograd"]

import contextlib

from compiled_autograd_utils import CompiledAutogradTestCase, OpRecorder

import torch
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.testing._internal.logging_utils import logs_to_string


WIDTH = 6


def training(device, shapes, compile_forward=False):
    def job(context):
        layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4))
        model = nn.Sequential(*layers).to(device)
        forward = model
        if compile_forward:
            forward = torch.compile(model, backend="aot_eager", dynamic=True)
        grads = []
        for shape in shapes:
            model.zero_grad()
            loss = forward(torch.randn(*shape, WIDTH, device=device)).mean(0).sum()
            with context:
                loss.backward()
            grads += [p.grad for p in model.parameters()]
        return grads

    return job


class SizeRecorder:
    """A compiler_fn that keeps the sizes of each call."""

    def __init__(self):
        self.graphs, self.calls = 0, []

    def __call__(self, gm):
        self.graphs += 1

        def run(inputs, sizes, *rest):
            self.calls.append(list(sizes))
            return gm(inputs, sizes, *rest)

        return run


class TestSizes(CompiledAutogradTestCase):
    def record(self, job, **options):
        recorder = SizeRecorder()
        torch.manual_seed(0)
        expected = job(contextlib.nullcontext())
        torch.manual_seed(0)
        actual = job(torch.compiler.compiled_autograd(recorder, **options))
        self.assertEqual(actual, expected)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)
        for sizes in recorder.calls:
            self.assertEqual({int, *map(type, sizes)}, {int})
        return recorder

    def test_each_size_comes_once(self, device):
        recorder = self.record(training(device, [(2, 5), (3, 7)]), dynamic=True)
        self.assertEqual(
            list(map(sorted, recorder.calls)), [[2, 5, 10, 60], [3, 7, 21, 126]]
        )
        self.assertEqual(recorder.graphs, 1)

    def test_only_sizes_that_changed_come(self, device):
        recorder = self.record(training(device, [(2, 5), (2, 7), (2, 9)]))
        self.assertEqual(
            list(map(sorted, recorder.calls)), [[], [7, 14, 84], [9, 18, 108]]
        )

    def test_enable_gets_each_size_once(self, device):
        recorder = SizeRecorder()
        with compiled_autograd._enable(recorder):
            training(device, [(2, 5)])(contextlib.nullcontext())
        self.assertEqual(list(map(sorted, recorder.calls)), [[2, 5, 10, 60]])

    @parametrize("first", [(5, 5), (WIDTH, 5), (2, 3), (1, 5)])
    def test_a_coincidence_costs_one_more_graph(self, device, first):
        job = training(device, [first, (3, 7), first, (4, 9)])
        self.assertEqual(self.record(job, dynamic=True).graphs, 2)
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)

    @parametrize("compile_forward", [False, True])
    def test_pin_compiled_through_coincidences(self, device, compile_forward):
        shapes = [(5, 5), (3, 7), (WIDTH, WIDTH), (1, 4), (4, 9)]
        job = training(device, shapes, compile_forward)
        self.assertSameAsEager(job, dynamic=True)

    @parametrize("dynamic", [False, True])
    def test_tensors_are_dynamic_with_their_sizes(self, device, dynamic):
        recorder = OpRecorder()
        job = training(device, [(2, 5), (2, 7), (2, 9), (2, 11)])
        self.assertSameAsEager(job, recorder.backend, dynamic=dynamic)
        self.assertEqual(recorder.graphs, 1 if dynamic else 2)

    def test_pin_subgraphs_of_a_rebuilt_graph_are_traced(self, device):
        def job(context):
            @torch.compile(backend="aot_eager", dynamic=True)
            def block(x):
                return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

            grads = []
            for shape in ((3, 3), (4, 5)):
                x = torch.ones(shape, device=device, requires_grad=True)
                loss = block(block(block(x))).sum()
                with context:
                    loss.backward()
                grads.append(x.grad)
            return grads

        self.assertSameAsEager(job, fullgraph=True, dynamic=True)

    def test_program_is_logged(self, device):
        name = "torch._dynamo.backward.runtime.programs"
        stream, logged = logs_to_string(name, "compiled_autograd")
        with logged(), torch.compiler.compiled_autograd(SizeRecorder()):
            torch.ones(2, device=device, requires_grad=True).sin().sum().backward()
        self.assertExpectedInline(
            stream.getvalue().splitlines()[-1],
            """segment       SumBackward0, SinBackward0, call_accumulate_grad""",
        )

    def test_pin_lengths_share_a_graph(self, device):
        counter = CompileCounterWithBackend("aot_eager")
        context = torch.compiler.compiled_autograd(
            torch.compile(backend=counter, dynamic=True), dynamic=True
        )
        for length in (3, 8, 3, 5):
            x = torch.ones(length, device=device, requires_grad=True)
            with context:
                x.mean().backward()
            self.assertEqual(x.grad, x / length)
        self.assertEqual(counter.frame_count, 1)

    def test_pin_enable_keeps_marked_tensors_dynamic(self, device):
        counter = CompileCounterWithBackend("aot_eager")
        for length in (3, 8, 5):
            x = torch.ones(length, device=device, requires_grad=True)
            torch._dynamo.mark_dynamic(x, 0)
            with compiled_autograd._enable(torch.compile(backend=counter)):
                x.mean().backward()
            self.assertEqual(x.grad, x / length)
        self.assertEqual(counter.frame_count, 1)

    def test_pin_inference_mode_and_an_empty_batch(self, device):
        context = torch.compiler.compiled_autograd(lambda gm: gm, dynamic=True)
        for length in (3, 0, 4, 3):
            x = torch.ones(length, device=device, requires_grad=True)
            loss = x.mean()
            with context, torch.inference_mode(length == 3):
                (grad,) = torch.autograd.grad(loss, x)
            self.assertEqual(grad, x / length)


instantiate_device_type_tests(TestSizes, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
