# Owner(s): ["module: compiled autograd"]

import random

from compiled_autograd_segment_utils import SegmentsTestCase, training
from compiled_autograd_utils import leaf

import torch
from torch._dynamo.backward.plan.repeats import longest_repeat, Repeat
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestRegional(SegmentsTestCase):
    def test_graphs_do_not_grow_with_depth(self, device):
        shallow, deep = (
            self.record(training(device, depth), regional=True) for depth in (4, 9)
        )
        self.assertEqual((deep.graphs, deep.ops), (shallow.graphs, shallow.ops))
        self.assertEqual(deep.runs, shallow.runs + 5)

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

    def test_hook_sees_earlier_gradients_by_any_alias(self, device):
        def job(context):
            flat, seen = (
                torch.zeros(6, 2, device=device),
                torch.zeros((), device=device),
            )
            y = torch.ones(2, device=device)
            for i, row in enumerate(flat):
                weight = leaf(device, i, 2)
                weight.grad = row
                y = (y * weight + 1).sin()
                if i == 3:
                    y.register_hook(lambda grad: (seen.add_(flat.norm()), None)[1])
            with context:
                y.sum().backward()
            return flat, seen

        ops = self.record(job, regional=True).ops
        self.assertEqual(ops["aten.linalg_vector_norm.default"], 1)

    def test_fullgraph_raises_without_checkpoints(self, device):
        y = leaf(device, 1, 2).sin()
        y.register_hook(lambda grad: print(end=""))
        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        with torch.compiler.compiled_autograd(compiler, regional=True):
            with self.assertRaisesRegex(torch._dynamo.exc.Unsupported, "print"):
                y.sum().backward()

    def test_a_segment_gets_each_size_once(self, device):
        calls = []

        def compiler(gm):
            return lambda *args: calls.append(args[1]) or gm(*args)

        context = torch.compiler.compiled_autograd(
            compiler, dynamic=True, regional=True
        )
        training(device, 4, lengths=(5, 7))(context)
        self.assertGreater(len(calls), 4)
        self.assertEqual({tuple(sizes) for sizes in calls} - {()}, {(5,), (7,)})

    def test_blocks_share_a_graph_despite_coincidences(self, device):
        def graphs(counts):
            def job(context):
                x = torch.randn(9, device=device, requires_grad=True)
                y = x
                for a, b, c in counts:
                    y = y.sin() * y[:a].mean() * y[:b].mean() * y[:c].mean()
                with context:
                    y.sum().backward()
                return x.grad

            torch._dynamo.reset()
            made = []
            context = torch.compiler.compiled_autograd(
                lambda gm: made.append(gm) or gm, dynamic=True, regional=True
            )
            torch.manual_seed(0)
            expected = job(torch.enable_grad())
            torch.manual_seed(0)
            self.assertEqual(job(context), expected)
            return len(made)

        mixed = [(2, 2, 3), (2, 3, 3), (3, 2, 3), (2, 3, 4), (4, 4, 4), (2, 3, 4)]
        self.assertEqual(graphs(mixed), graphs([(2, 3, 4)] * 6))

    @parametrize("has_subgraphs", [False, True])
    def test_compiled_blocks_through_coincidences(self, device, has_subgraphs):
        def job(context):
            @torch.compile(backend="aot_eager", dynamic=True)
            def block(x):
                if has_subgraphs:
                    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
                return x.sin() * x.mean(0)

            grads = []
            for shape in ((3, 3), (4, 5), (1, 4)):
                x = torch.ones(shape, device=device, requires_grad=True)
                loss = block(block(block(x))).sum()
                with context:
                    loss.backward()
                grads.append(x.grad)
            return grads

        self.assertSameAsEager(job, fullgraph=True, dynamic=True, regional=True)


class TestRepeats(TestCase):
    def test_none(self):
        for text in ("", "a", "abcdefg", "abcab"):
            self.assertIsNone(longest_repeat(text))

    def test_between_a_head_and_a_tail(self):
        self.assertEqual(longest_repeat("xy" + "abc" * 4 + "z"), Repeat(2, 14, 3))

    def test_block_wins_over_its_own_repeats(self):
        block = "ab" * 20 + "cd" * 10 + "e"
        self.assertEqual(longest_repeat(block * 5).period, len(block))

    def test_random_blocks(self):
        for seed in range(50):
            rng = random.Random(seed)
            block = rng.choices(range(12), k=rng.randint(20, 200))
            times = rng.randint(2, 40)
            found = longest_repeat([-1, *block * times, -2])
            self.assertEqual((found.period, found.times), (len(block), times))


instantiate_device_type_tests(TestRegional, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
