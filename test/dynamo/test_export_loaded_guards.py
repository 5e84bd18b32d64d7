# Owner(s): ["oncall: export"]

import copy

from reexport_utils import AUTO, module_of, Parity, refuses, reloaded

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export
from torch.fx.passes.infra.pass_base import PassResult
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


STEPS = {
    "decompose": lambda ep: ep.run_decompositions(),
    "transform": lambda ep: ep._transform_do_not_use(lambda gm: PassResult(gm, True)),
    "update": lambda ep: ep._update(ep.graph_module, ep.graph_signature),
}


class TestLoadedProgram(TestCase):
    @parametrize("step", STEPS)
    def test_guards_survive(self, device, step):
        x = torch.randn(4, device=device)
        ep = reloaded(export(Parity(), (x,), dynamic_shapes=(AUTO,)))
        module = reloaded(STEPS[step](ep)).module()
        self.assertEqual(module(x[:2]), x[:2] + 1)
        with refuses(self):
            module(x[:3])

    @parametrize("removed", ["unused", "same_length"])
    def test_guards_follow_their_inputs_through_a_pass(self, device, removed):
        def forward(self, first, x):
            torch._check(removed == "unused" or first.shape[0] == x.shape[0])
            return x + 1 if x.shape[0] % 2 == 0 else x - 1

        args = torch.randn(4, device=device), torch.randn(4, device=device)
        ep = reloaded(export(module_of(forward), args, dynamic_shapes=(AUTO, AUTO)))
        gm, signature = copy.deepcopy((ep.graph_module, ep.graph_signature))
        first, x = gm.graph.find_nodes(op="placeholder")
        first.replace_all_uses_with(x)
        gm.graph.erase_node(first)
        del signature.input_specs[0]
        guards = ep._update(gm, signature)._guards_code
        inputs = [{"L": {"flat_args": [torch.ones(n)]}} for n in (6, 3)]
        self.assertEqual(
            [all(eval(g, i) for g in guards) for i in inputs], [True, False]
        )

    def test_derived_dim_decomposes(self, device):
        n, x = Dim("n", max=8), torch.randn(10, device=device)
        model = module_of(lambda self, a, b: a.repeat(2) + b)
        ep = export(
            model, (x[:3].clone(), x[:6].clone()), dynamic_shapes=({0: n}, {0: 2 * n})
        )
        module = reloaded(ep).run_decompositions().module()
        self.assertEqual(module(x[:5], x), model(x[:5], x))
        with refuses(self):
            module(x[:4], x)


instantiate_device_type_tests(TestLoadedProgram, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
