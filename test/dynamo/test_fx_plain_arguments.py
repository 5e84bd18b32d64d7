# Owner(s): ["module: fx"]

import sys

import torch
from torch import fx
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import PythonKeyTracer
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def count_calls(fn):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return sum(event.endswith("call") for event in events)


class TestPlainArguments(TestCase):
    def test_create_node_makes_no_call_for_a_plain_argument(self):
        graph = fx.Graph()
        args = [graph.placeholder("x")], (None, torch.device("cpu"), [2] * 1000)
        calls = count_calls(lambda: graph.call_function(print, args))
        self.assertTrue(list(graph.nodes)[-1].args == args)
        self.assertLess(calls, 1000)

    def test_pin_a_nested_symint_still_warns(self):
        size = ShapeEnv().create_unbacked_symint()
        with self.assertWarnsRegex(UserWarning, "Raw SymInt value"):
            fx.Graph().call_function(print, (), {"sizes": [1, (None, size)]})

    def test_create_arg_makes_few_calls_for_a_plain_argument(self):
        tracer = PythonKeyTracer()
        tracer.root, tracer.graph, tracer.tensor_attrs = (
            torch.nn.Module(),
            fx.Graph(),
            {},
        )
        x = tracer.create_proxy("placeholder", "x", (), {})
        weight = torch.nn.Parameter(torch.ones(1))
        self.assertLess(count_calls(lambda: tracer.create_arg([1] * 100)), 1000)
        (node,), rest, attr = tracer.create_arg(([x], (1, None, True), weight))
        self.assertIs(node, x.node)
        self.assertEqual((rest, attr.op), ((1, None, True), "get_attr"))


if __name__ == "__main__":
    run_tests()
