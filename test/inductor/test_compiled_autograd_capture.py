# Owner(s): ["module: compiled autograd"]

import contextlib
from unittest import mock

import torch
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal.common_device_type import instantiate_device_type_tests


def gradients(device, depth, context):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(depth))
    model = nn.Sequential(*layers).to(device)
    with context:
        model(torch.randn(2, 3, 4, device=device)).sum().backward()
    return [p.grad for p in model.parameters()]


class TestCapture(TestCase):
    def calls(self, device, depth, owner, name):
        """The arguments of each call of a method, during the first backward."""
        torch._dynamo.reset()
        counters.clear()
        expected = gradients(device, depth, contextlib.nullcontext())
        context = compiled_autograd._enable(lambda gm: gm, dynamic=True)
        method = getattr(owner, name)
        with mock.patch.object(owner, name, autospec=True, side_effect=method) as spy:
            self.assertEqual(gradients(device, depth, context), expected)
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)
        return [call.args for call in spy.call_args_list]

    def test_symbols_do_not_grow_with_depth(self, device):
        name = "create_symbol"
        shallow, deep = (self.calls(device, depth, ShapeEnv, name) for depth in (2, 6))
        self.assertEqual(len(deep), len(shallow))

    def test_formulas_run_no_fake_op(self, device):
        def zeros(depth):
            calls = self.calls(device, depth, FakeTensorMode, "dispatch")
            return sum(op is torch.ops.aten.zeros.default for _, op, *_ in calls)

        self.assertEqual(zeros(6), zeros(2))

    def test_pin_nodes_name_their_origin(self, device):
        graphs = []
        context = compiled_autograd._enable(lambda gm: graphs.append(gm) or gm)
        gradients(device, 1, context)
        self.assertRegex(
            graphs[0].print_readable(print_output=False),
            r"in set_node_origin, code: TanhBackward0 \(NodeCall 2\)",
        )


instantiate_device_type_tests(TestCapture, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
