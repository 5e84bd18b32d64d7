# Owner(s): ["module: functionalization"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._higher_order_ops.auto_functionalize import try_use_slice
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("offsets_test::add_", mutates_args=["x"])
def add_(x: torch.Tensor, value: torch.Tensor) -> None:
    x.add_(value)


VIEWS = {
    "rows": lambda t: t[1:3],
    "columns": lambda t: t[:, 1:3],
    "block": lambda t: t[1:3, 1:3],
    "stepped": lambda t: t[::2],
    "row": lambda t: t[1],
    "transposed": lambda t: t.t()[1:],
}


def window(flat, offset):
    return flat[offset : offset + 20].view(5, 4)


class TestViewOffsets(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def check(self, device, view, backend, offsets, dynamic=False):
        def fn(t, value):
            add_(view(t), value)

        counter = CompileCounterWithBackend(backend)
        compiled = torch.compile(fn, backend=counter, fullgraph=True, dynamic=dynamic)
        value = torch.ones((), device=device)
        for offset in offsets:
            expected, actual = (torch.zeros(64, device=device) for _ in range(2))
            fn(window(expected, offset), value)
            compiled(window(actual, offset), value)
            self.assertEqual(actual, expected)
        self.assertEqual(counter.frame_count, 1)

    @parametrize("view", VIEWS)
    def test_one_graph_serves_every_offset(self, device, view):
        self.check(device, VIEWS[view], "aot_eager", offsets=(8, 20, 0))

    @parametrize("view", ["rows", "columns"])
    @parametrize("backend, dynamic", [("aot_eager", True), ("inductor", False)])
    def test_slice(self, device, view, backend, dynamic):
        self.check(device, VIEWS[view], backend, (8, 20), dynamic)

    def test_view_with_the_shape_of_a_slice(self, device):
        # It has the strides of the base, but its rows wrap around the base's rows.
        base = torch.zeros(24, device=device)[:20].view(5, 4)
        self.assertEqual(try_use_slice(base, base[:, 2:4]), (1, 2, 4))
        self.assertIsNone(try_use_slice(base, base.as_strided((5, 2), (4, 1), 3)))

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_in_a_compiled_backward(self, device, backend):
        def run(backward):
            flat = torch.zeros(64, device=device)
            x = torch.ones(4, device=device, requires_grad=True)
            buffer, y = window(flat, 8), x * 2
            y.register_hook(lambda grad: add_(buffer[1:3], grad))
            backward(y.sum())
            return flat, x.grad

        compiler = torch.compile(backend=backend, fullgraph=True)
        compiled = compiled_autograd._enable(compiler)(torch.Tensor.backward)
        self.assertEqual(run(compiled), run(torch.Tensor.backward))

    def test_pin_as_strided_counts_from_the_start_of_the_storage(self, device):
        def view(t):
            return t.as_strided((2,), (2,), 20)

        for offset in (8, 12):
            torch._dynamo.reset()
            self.check(device, view, "aot_eager", offsets=(offset,))

    def test_pin_saved_graphs_count_from_the_start_of_the_storage(self, device):
        flat = torch.zeros(8, device=device)
        _, result = torch.ops.higher_order.auto_functionalized_v2(
            torch.ops.offsets_test.add_.default,
            value=torch.ones((), device=device),
            _all_bases=[flat[2:]],
            _x_base_index=0,
            _x_size=(2,),
            _x_stride=(2,),
            _x_storage_offset=3,
        )
        self.assertEqual(result.tolist(), [0, 1, 0, 1, 0, 0])

    @parametrize("v2", [False, True])
    def test_pin_mutating_op_recomputed_by_a_checkpoint(self, device, v2):
        def block(x):
            scale = torch.ones_like(x)
            add_(scale, x.detach())
            return (x * scale).sin()

        def fn(x):
            return checkpoint(block, x, use_reentrant=False).sum()

        x = torch.randn(4, device=device, requires_grad=True)
        (expected,) = torch.autograd.grad(fn(x), x)
        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        graphs = []

        def record(gm):
            graphs.append(gm)
            return compiler(gm)

        with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
            loss = compiler(fn)(x)
            with compiled_autograd._enable(record):
                loss.backward()
        self.assertEqual(x.grad, expected)
        self.assertEqual(dict(counters["graph_break"]), {})
        hops = torch.ops.higher_order
        target = hops.auto_functionalized_v2 if v2 else hops.auto_functionalized
        (gm,) = graphs
        self.assertEqual(len(gm.graph.find_nodes(op="call_function", target=target)), 1)


instantiate_device_type_tests(TestViewOffsets, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
