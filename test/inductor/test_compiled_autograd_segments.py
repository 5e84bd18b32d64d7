# Owner(s): ["module: compiled autograd"]


from compiled_autograd_utils import (
    CompiledAutogradTestCase,
    HandWrittenCheckpoint,
    leaf,
    nonreentrant,
    OpRecorder,
    reentrant,
)

import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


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


def plain(fn, *args):
    return fn(*args)


def training(device, depth, wrap=plain, lengths=(5,), accumulate=False, width=4):
    def job(context):
        blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width))
            for _ in range(depth)
        ).to(device)
        results = []
        for length in lengths:
            x = torch.randn(length, width, device=device, requires_grad=True)
            for block in blocks:
                x = wrap(block, x).sin()
            with context:
                x.square().sum().backward()
            results += [p.grad.clone() for p in blocks.parameters()]
            if not accumulate:
                blocks.zero_grad()
        return results

    return job


class TestSegments(CompiledAutogradTestCase):
    def record(self, job, default_compiler=False, **options):
        torch._dynamo.reset()
        recorder = OpRecorder()
        with config.patch(
            compiled_autograd_kwargs_override={"backend": recorder.backend}
        ):
            backend = None if default_compiler else recorder.backend
            self.assertSameAsEager(job, backend, **options)
        self.assertEqual(counters["graph_break"], {})
        return recorder

    @parametrize("checkpointed", [False, True])
    def test_graphs_do_not_grow_with_depth(self, device, checkpointed):
        wrap, regional = (nonreentrant, None) if checkpointed else (plain, True)
        shallow, deep = (
            self.record(training(device, depth, wrap), regional=regional)
            for depth in (4, 9)
        )
        self.assertEqual((deep.graphs, deep.ops), (shallow.graphs, shallow.ops))
        self.assertEqual(deep.runs, shallow.runs + 5)

    def test_accumulation_compiles_nothing(self, device):
        once = self.record(training(device, 4, nonreentrant))
        thrice = self.record(training(device, 4, nonreentrant, (5, 5, 5), True))
        self.assertEqual((thrice.graphs, thrice.runs), (once.graphs, 3 * once.runs))
        self.assertGreaterEqual(once.runs, 4)

    def test_lengths_compile_once_more(self, device):
        static = self.record(training(device, 4, nonreentrant))
        varying = self.record(training(device, 4, nonreentrant, (5, 6, 7, 9, 11)))
        self.assertLessEqual(varying.graphs, 2 * static.graphs)
        self.assertEqual(varying.runs, 5 * static.runs)
        self.assertGreaterEqual(static.runs, 4)

    def test_default_cuts_only_where_it_pays(self, device):
        def runs(depth, **options):
            return self.record(training(device, depth), **options).runs

        self.assertEqual(runs(3, default_compiler=True), 1)
        self.assertGreater(runs(24, default_compiler=True), 2)
        self.assertEqual(runs(24, default_compiler=True, regional=False), 1)
        self.assertEqual(runs(24), 1)

    def test_segments_have_the_five_arguments(self, device):
        names = []

        def compiler(gm):
            names.append([n.target for n in gm.graph.find_nodes(op="placeholder")])
            return gm

        training(device, 4)(torch.compiler.compiled_autograd(compiler, regional=True))
        self.assertGreater(len(names), 1)
        for arguments in names:
            self.assertEqual(
                arguments, ["inputs", "sizes", "scalars", "hooks", "packed_data"]
            )

    def test_bad_regional(self, device):
        with self.assertRaisesRegex(TypeError, "regional must be a bool or None"):
            torch.compiler.compiled_autograd(regional="yes")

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

    def test_fullgraph_raises_without_checkpoints(self, device):
        y = leaf(device, 1, 2).sin()
        y.register_hook(lambda grad: print(end=""))
        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        with torch.compiler.compiled_autograd(compiler, regional=True):
            with self.assertRaisesRegex(torch._dynamo.exc.Unsupported, "print"):
                y.sum().backward()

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


instantiate_device_type_tests(TestSegments, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
