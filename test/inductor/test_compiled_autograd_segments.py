# Owner(s): ["module: compiled autograd"]

import gc
import re
import weakref

from compiled_autograd_segment_utils import SegmentsTestCase, training
from compiled_autograd_utils import (
    HandWrittenCheckpoint,
    leaf,
    nonreentrant,
    reentrant,
)

import torch
from torch._dynamo import config
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.testing._internal.logging_utils import logs_to_string


@torch.library.custom_op("test_ca_segments::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("test_ca_segments::count_", mutates_args=["calls"])
def count_(calls: torch.Tensor) -> None:
    calls.add_(1)


def cube_backward(ctx, grad):
    (x,) = ctx.saved_tensors
    return grad * 3 * cube(x) / x


cube.register_fake(torch.empty_like)
cube.register_autograd(
    cube_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class TestSegments(SegmentsTestCase):
    def test_graphs_do_not_grow_with_depth(self, device):
        shallow, deep = (
            self.record(training(device, depth, nonreentrant)) for depth in (4, 9)
        )
        self.assertEqual((deep.graphs, deep.ops), (shallow.graphs, shallow.ops))
        self.assertEqual(deep.runs, shallow.runs + 5)

    def test_accumulation_compiles_once_more(self, device):
        once = self.record(training(device, 4, nonreentrant))
        often = self.record(training(device, 4, nonreentrant, (5, 5, 5, 5), True))
        self.assertLessEqual(often.graphs, 2 * once.graphs)
        self.assertEqual(often.runs, 4 * once.runs)
        self.assertGreaterEqual(once.runs, 4)

    def test_hook_after_an_accumulation_is_traced(self, device):
        def sgd(weight):
            weight.sub_(weight.grad.sign())
            weight.grad = None

        def job(context):
            weights, y = [leaf(device, i, 2) for i in range(4)], leaf(device, 1, 2)
            for weight in weights:
                weight.register_post_accumulate_grad_hook(sgd)
                y = nonreentrant(lambda t, weight=weight: (t + weight).sin(), y)
            with context:
                y.sum().backward()
            return weights, [weight.grad for weight in weights]

        self.assertGreater(self.record(job, fullgraph=True).ops["aten.sign.default"], 0)

    def test_pin_fullgraph_raises_after_another_compiler_made_a_step(self, device):
        def backward():
            y = leaf(device, 1, 2).sin()
            y.register_hook(torch.compiler.disable(lambda grad: None))
            with torch.compiler.compiled_autograd():
                y.sum().backward()

        with config.patch(compiled_autograd_kwargs_override={"backend": "eager"}):
            backward()
        self.assertEqual(counters["stats"]["unique_graphs"], 2)
        with config.patch(compiled_autograd_kwargs_override={"fullgraph": True}):
            self.assertRaises(torch._dynamo.exc.Unsupported, backward)

    def test_a_gradient_is_dropped_at_its_last_use(self, device):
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

    def test_program_is_logged(self, device):
        def noisy(grad):
            torch._dynamo.graph_break()

        x = leaf(device, 1, 2)
        y = x.exp()
        y.register_hook(noisy)
        loss = nonreentrant(torch.sin, y).sum()
        context = torch.compiler.compiled_autograd(torch.compile(backend="eager"))
        name = "torch._dynamo.backward.runtime.programs"
        stream, logged = logs_to_string(name, "compiled_autograd")
        with logged(), context:
            loss.backward()
        text = stream.getvalue().rpartition("runs:\n")[2]
        self.assertExpectedInline(
            re.sub(r" \(.*\): (.*?break)\..*", r": \1", text),
            """\
segment       SumBackward0
recomputation 1 saved tensors
segment       SinBackward0
step          the hook noisy: it has a graph break
segment       ExpBackward0, call_accumulate_grad
""",
        )

    def test_lengths_compile_once_more(self, device):
        static = self.record(training(device, 4, nonreentrant))
        varying = self.record(training(device, 4, nonreentrant, (5, 6, 7, 9, 11)))
        self.assertLessEqual(varying.graphs, 2 * static.graphs)
        self.assertEqual(varying.runs, 5 * static.runs)
        self.assertGreaterEqual(static.runs, 4)

    def test_ops_in_a_checkpoint_are_traced(self, device):
        def job(context):
            x, calls = leaf(device, 1, 2), torch.zeros((), device=device)

            def block(x):
                y = cube(x)
                y.register_hook(lambda grad: count_(calls))
                return y.sin()

            loss = nonreentrant(block, x).sum()
            with context:
                loss.backward()
            return x.grad, calls

        ops = self.record(job, fullgraph=True).ops
        self.assertEqual(ops["test_ca_segments.cube.default"], 1)
        self.assertEqual(ops["auto_functionalized_v2"], 1)

    @parametrize(
        "what", ["print", "retain_grad", "save_on_cpu", "hand-written", "grad"]
    )
    def test_python_that_does_not_trace_is_a_step(self, device, what):
        def job(context):
            x, weight, seen = leaf(device, 1, 2), leaf(device, 3, 4), []
            y = x * 2
            if what == "print":
                y.register_hook(lambda grad: print(end="") or seen.append(grad))
            elif what == "retain_grad":
                y.retain_grad()
            elif what == "grad":
                y.register_hook(lambda grad: grad * weight.grad)
            if what == "save_on_cpu":
                with torch.autograd.graph.save_on_cpu():
                    z = y.cos()
            elif what == "hand-written":
                z = HandWrittenCheckpoint.apply(lambda t: t * weight, y)
            else:
                z = y.cos()
            loss = nonreentrant(lambda t: t.sin() * weight, z).sum()
            with context:
                loss.backward()
            return x.grad, weight.grad, seen, y.retains_grad and y.grad

        self.assertGreater(self.record(job, fullgraph=True).runs, 1)

    def test_pin_unused_input_gives_no_nan(self, device):
        def job(context):
            x = leaf(device, 0)
            with context:
                reentrant(lambda used, unused: used.sin(), x, x.sqrt()).backward()
            return x.grad

        self.assertSameAsEager(job)

    def test_segments_run_without_cuda_graphs(self, device):
        annotations = []

        def backend(gm, example_inputs):
            annotations.append(gm.meta.get("cudagraph_annotation"))
            return gm

        self.assertSameAsEager(training(device, 2, nonreentrant), backend)
        self.assertEqual({a and a.fwd for a in annotations}, {False})

    def test_pin_function_of_one_call_is_not_kept(self, device):
        def scaled(x, factor):
            class Scale(torch.autograd.Function):
                forward = staticmethod(lambda ctx, x: x * factor)
                backward = staticmethod(lambda ctx, grad: grad * factor)

            return Scale.apply(x)

        x, factor = leaf(device, 1, 2), torch.full((), 3.0, device=device)
        with torch.compiler.compiled_autograd(lambda gm: gm):
            scaled(x, factor).sum().backward()
        self.assertEqual(x.grad.tolist(), [3, 3])
        reference = weakref.ref(factor)
        del factor
        gc.collect()
        self.assertIsNone(reference())


instantiate_device_type_tests(TestSegments, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
