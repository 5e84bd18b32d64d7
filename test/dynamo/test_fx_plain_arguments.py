# Owner(s): ["module: fx"]

from unittest import mock

import torch
from torch import fx
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import PythonKeyTracer
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree


class TestPlainArguments(TestCase):
    def test_create_node_skips_the_pytree_traversal(self):
        graph = fx.Graph()
        args = [graph.placeholder("x")], (None, 6, torch.device("cpu"), [2, 3])
        with mock.patch.object(pytree, "tree_iter", wraps=pytree.tree_iter) as spy:
            node = graph.call_function(print, args, {"dtype": torch.float32})
        self.assertTrue(node.args == args)
        spy.assert_not_called()

    def test_pin_a_nested_symint_still_warns(self):
        size = ShapeEnv().create_unbacked_symint()
        with self.assertWarnsRegex(UserWarning, "Raw SymInt value"):
            fx.Graph().call_function(print, (), {"sizes": [1, (None, size)]})

    def test_create_arg_skips_the_checks_for_other_types(self):
        tracer = PythonKeyTracer()
        tracer.root, tracer.graph, tracer.tensor_attrs = (
            torch.nn.Module(),
            fx.Graph(),
            {},
        )
        x = tracer.create_proxy("placeholder", "x", (), {})
        weight = torch.nn.Parameter(torch.ones(1))
        with mock.patch.object(fx.Tracer, "create_arg") as spy:
            (node,), rest, attr = tracer.create_arg(([x], (1, None, True), weight))
        spy.assert_not_called()
        self.assertIs(node, x.node)
        self.assertEqual((rest, attr.op), ((1, None, True), "get_attr"))


if __name__ == "__main__":
    run_tests()
