# Owner(s): ["module: aotdispatch"]

import random

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def read_around_a_write(written, read):
    before = read * 2
    written.add_(1)
    return before + read


# Each gives two 2x2 views of a 4x4 matrix, all with the same strides.
PAIRS = {
    "apart": lambda m: (m[:2, :2], m.clone()[:2, :2]),
    "disjoint": lambda m: (m[:2, :2], m[2:, :2]),
    "interleaved": lambda m: (m[:2, :2], m[:2, 2:]),
    "same": lambda m: (m[:2, :2], m[:2, :2]),
    "same_elsewhere": lambda m: (m[2:, 2:], m[2:, 2:]),
    "lower": lambda m: (m[:2, :2], m[1:3, :2]),
    "lower_left": lambda m: (m[:2, 1:3], m[1:3, :2]),
    "other_base": lambda m: ((m := m.repeat(2, 1))[:2, :2], m[1:3, :2]),
}


def observe(fn, name, device):
    matrix = torch.arange(16.0, device=device).view(4, 4).clone()
    inputs = PAIRS[name](matrix)
    return fn(*inputs), inputs, matrix


class TestOverlappingInputs(TestCase):
    def check(self, compiled, names, device):
        for name in names:
            expected = observe(read_around_a_write, name, device)
            self.assertEqual(observe(compiled, name, device), expected, msg=name)

    @parametrize("dynamic", [False, True])
    @parametrize("first", ["apart", "interleaved", "same", "lower"])
    def test_any_sharing_after_any_other(self, device, first, dynamic):
        compiled = torch.compile(
            read_around_a_write, backend="aot_eager", fullgraph=True, dynamic=dynamic
        )
        self.check(compiled, [first, *PAIRS, first], device)

    @torch._functorch.config.patch(enable_autograd_cache=True)
    def test_graph_from_the_cache(self, device):
        for names in (["apart", "same"], ["apart", "same", "apart"]):
            torch._dynamo.reset()
            counters.clear()
            self.check(
                torch.compile(read_around_a_write, fullgraph=True), names, device
            )
        self.assertEqual(counters["aot_autograd"]["autograd_cache_hit"], 2)

    def test_slices_share_a_graph_until_they_overlap(self, device):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(read_around_a_write, backend=counter, fullgraph=True)

        def run(fn, positions):
            cache = torch.arange(120.0, device=device).view(2, 3, 10, 2).clone()
            return [fn(cache[:, :, i], cache[:, :, j]) for i, j in positions], cache

        apart = [(i, (i + 3) % 10) for i in range(10)]
        for positions, graphs in ((apart, 1), ([(4, 4), *apart], 2)):
            self.assertEqual(
                run(compiled, positions), run(read_around_a_write, positions)
            )
            self.assertEqual(counter.frame_count, graphs)

    def test_pin_sizes_that_grow_into_each_other(self, device):
        def run(fn):
            flat = torch.arange(12.0, device=device)
            return [fn(flat[2 : 2 + n], flat[6 : 6 + n]) for n in (3, 4, 5)], flat

        compiled = torch.compile(read_around_a_write, backend="aot_eager", dynamic=True)
        self.assertEqual(run(compiled), run(read_around_a_write))

    def test_inputs_that_are_only_read_may_overlap(self, device):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(lambda out, a, b: out.add_(a * b), backend=counter)
        rows = torch.ones(8, 2, device=device)
        for i in range(1, 8):
            compiled(rows[i], rows[0], rows[0])
        self.assertEqual(rows[1:], torch.full_like(rows[1:], 2))
        self.assertEqual(counter.frame_count, 1)

    def test_pin_no_guard_without_a_mutation(self, device):
        def fn(a, b):
            return a + b

        torch.compile(fn, backend="aot_eager")(*torch.ones(2, 2, device=device))
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(fn)
        self.assertEqual(entry.guard_manager.root.get_epilogue_lambda_guards(), [])

    def test_compiled_backward(self, device):
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, written, read):
                ctx.save_for_backward(written, read)
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                return grad * read_around_a_write(*ctx.saved_tensors), None, None

        def gradient(written, read):
            x = torch.ones(2, 2, device=device, requires_grad=True)
            return torch.autograd.grad(Scale.apply(x, written, read).sum(), x)[0]

        names = ["disjoint", "lower", "same_elsewhere", "apart"]
        expected = [observe(gradient, name, device) for name in names]
        with compiled_autograd._enable(
            torch.compile(backend="aot_eager", fullgraph=True)
        ):
            self.assertEqual([observe(gradient, n, device) for n in names], expected)
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)

    def test_overlap_is_exact(self, device):
        from torch._functorch._aot_autograd.input_overlap import overlapping_inputs

        rng = random.Random(0)
        addresses = torch.arange(240, dtype=torch.uint8)

        def random_view():
            t = addresses.view(rng.choice([torch.uint8, torch.int16, torch.int32]))
            t = t.view(rng.choice([(-1,), (5, -1), (3, 4, -1), (2, 2, 3, -1)]))
            bounds = (sorted(rng.choices(range(n + 1), k=2)) for n in t.shape)
            return t[tuple(slice(a, b + 1, rng.randint(1, 3)) for a, b in bounds)]

        def bytes_of(t):
            return (
                set(
                    torch.tensor(t.flatten().tolist(), dtype=t.dtype)
                    .view(torch.uint8)
                    .tolist()
                )
                if t.numel()
                else set()
            )

        for _ in range(2000):
            a, b = random_view(), random_view()
            expected = [0, 1] if bytes_of(a) & bytes_of(b) else []
            self.assertEqual(overlapping_inputs([a, b], [0, 1]), expected)


instantiate_device_type_tests(
    TestOverlappingInputs, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
