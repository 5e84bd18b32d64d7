# Owner(s): ["module: compiled autograd"]

from unittest import mock

from compiled_autograd_utils import CompiledAutogradTestCase

import torch
from torch import fx, nn
from torch._inductor.test_case import run_tests
from torch._logging._internal import trace_log
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal.common_device_type import instantiate_device_type_tests


def training(device, depth):
    def job(context):
        layers = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(depth))
        model = nn.Sequential(*layers).to(device)
        with context:
            model(torch.randn(2, 3, 4, device=device)).sum().backward()
        return [p.grad for p in model.parameters()]

    return job


class TestCapture(CompiledAutogradTestCase):
    def calls(self, device, depth, owner, name):
        """The arguments of each call of a method, during the first backward."""
        torch._dynamo.reset()
        method = getattr(owner, name)
        with mock.patch.object(owner, name, autospec=True, side_effect=method) as spy:
            job = training(device, depth)
            self.assertSameAsEager(job, "eager", regional=True, dynamic=True)
        return [call.args for call in spy.call_args_list]

    def test_symbols_do_not_grow_with_depth(self, device):
        shallow, deep = (
            self.calls(device, depth, ShapeEnv, "create_symbol") for depth in (4, 12)
        )
        self.assertEqual(len(deep), len(shallow))

    def test_no_code_is_generated_for_a_graph_that_is_cut(self, device):
        trace_log.removeHandler(self.handler)  # which has the graph printed

        def largest(depth):
            calls = self.calls(device, depth, fx.Graph, "python_code")
            return max(len(graph.nodes) for graph, *_ in calls)

        self.assertEqual(largest(12), largest(4))

    def test_formulas_run_no_fake_op(self, device):
        def zeros(depth):
            calls = self.calls(device, depth, FakeTensorMode, "dispatch")
            return sum(op is torch.ops.aten.zeros.default for _, op, *_ in calls)

        self.assertEqual(zeros(12), zeros(4))

    def test_pin_compiler_gets_a_plain_graph_module(self, device):
        graphs = []
        context = torch.compiler.compiled_autograd(lambda gm: graphs.append(gm) or gm)
        training(device, 1)(context)
        (gm,) = graphs
        self.assertEqual(type(gm).__bases__, (fx.GraphModule,))
        self.assertEqual(type(gm).__name__, "CompiledAutograd0")
        self.assertRegex(
            gm.print_readable(print_output=False),
            r"in set_node_origin, code: TanhBackward0 \(NodeCall 2\)",
        )


instantiate_device_type_tests(TestCapture, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
