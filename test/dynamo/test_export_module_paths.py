# Owner(s): ["oncall: export"]

from reexport_utils import module_of, Stateful

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export, unflatten
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def calls(ep):
    """The path and the number of each module call that each op is inside."""
    graphs = (m.graph for m in ep.graph_module.modules())
    return [
        [
            (path, key.partition("@")[2])
            for key, (path, _) in node.meta["nn_module_stack"].items()
        ]
        for graph in graphs
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
    ]


class TestEmbedded(TestCase):
    def exported(self, device):
        model, x = Stateful().to(device), torch.randn(4, 3, device=device)
        shapes = ({0: Dim("n", max=8)},)
        return model, export(model, (x,), dynamic_shapes=shapes).module(), x

    @parametrize("strict", [False, True])
    def test_paths_equal_the_eager_models(self, device, strict):
        model, module, x = self.exported(device)

        def outer(inner):
            block = torch.nn.Sequential(inner, torch.nn.Tanh())
            return module_of(lambda self, x: self.block(self.block(x) + 1), block=block)

        ep = export(outer(module), (x,), strict=strict)
        self.assertEqual(calls(ep), calls(export(outer(model), (x,), strict=strict)))
        self.assertEqual(unflatten(ep)(x), outer(model)(x))

    @parametrize("strict", [False, True])
    def test_paths_inside_a_branch(self, device, strict):
        def forward(self, x):
            return torch.cond(x.sum() > 0, self.linear, torch.sin, (x,))

        model = module_of(forward, linear=torch.nn.Linear(3, 3, device=device))
        x = torch.randn(4, 3, device=device)
        outer = torch.nn.Sequential(export(model, (x,)).module())
        ep = export(outer, (x,), strict=strict)
        innermost = {stack[-1][0].removeprefix("_export_root.") for stack in calls(ep)}
        self.assertLessEqual(innermost, {"0", "0.linear"})
        self.assertEqual(unflatten(ep)(x.abs()), model(x.abs()))

    @parametrize("strict", [False, True])
    def test_checks_are_no_module(self, device, strict):
        model, module, x = self.exported(device)
        outer = module_of(lambda self, x: self.inner(x[x[:, 0] > 0]), inner=module)
        ep = export(outer, (x.abs(),), strict=strict)
        paths = [entry.fqn for entry in ep.module_call_graph]
        paths += [path for stack in calls(ep) for path, _ in stack]
        self.assertNotIn("_guards_fn", " ".join(paths))
        self.assertEqual(unflatten(ep)(x.abs()), model(x.abs()))


instantiate_device_type_tests(TestEmbedded, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
