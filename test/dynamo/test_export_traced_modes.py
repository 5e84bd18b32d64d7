# Owner(s): ["oncall: export"]

import copy

from reexport_utils import reloaded

import torch
from torch import nn
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export, unflatten
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if self.training else x


class BranchingInCond(Branching):
    def forward(self, x):
        return torch.cond(
            x.sum() > 0, lambda t: t * (2 + self.training), torch.sin, (x,)
        )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(4, 2, dropout=0.5)

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


DEPENDENT = {
    "dropout": nn.Dropout,
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "attention": Attention,
    "branch": Branching,
    "branch_in_cond": BranchingInCond,
}
INDEPENDENT = {
    "linear": lambda: nn.Linear(4, 4),
    "no_dropout": lambda: nn.Dropout(0.0),
    "no_statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
}
ROUTES = {
    "copy": lambda ep: copy.copy(ep.module()),
    "deepcopy": lambda ep: copy.deepcopy(ep.module()),
    "loaded": lambda ep: copy.deepcopy(reloaded(ep).run_decompositions().module()),
    "unflattened": unflatten,
    "again": lambda ep: copy.deepcopy(export(ep.module(), *ep.example_inputs).module()),
}


class TestTracedModes(TestCase):
    def assertHasMode(self, module, training):
        self.assertIs(module.train(training), module)
        with self.assertRaisesRegex(NotImplementedError, "graph depends on that"):
            nn.Sequential(module).train(not training)

    @parametrize("name", DEPENDENT)
    @parametrize("training", [False, True])
    @parametrize("strict", [False, True])
    def test_other_mode_raises(self, device, name, training, strict):
        model = nn.Sequential(DEPENDENT[name]()).to(device).train(training)
        program = export(model, (torch.ones(3, 4, device=device),), strict=strict)
        self.assertHasMode(copy.deepcopy(program.module()), training)
        self.assertNotIn("training", vars(nn.Module))

    @parametrize("route", ROUTES)
    @parametrize("name", ["dropout", "branch"])
    def test_mode_is_carried_along(self, device, route, name):
        model = nn.Sequential(DEPENDENT[name]()).eval()
        self.assertHasMode(
            ROUTES[route](export(model, (torch.ones(4, device=device),))), False
        )

    def test_program_that_recorded_no_mode(self, device):
        program = export(nn.Dropout().eval(), (torch.ones(4, device=device),))
        program.graph_module.meta.clear()
        self.assertHasMode(copy.deepcopy(program.module()), False)

    @parametrize("name", INDEPENDENT)
    @parametrize("strict", [False, True])
    def test_pin_graph_that_is_the_same_in_both_modes(self, device, name, strict):
        model, x = (
            nn.Sequential(INDEPENDENT[name]()).to(device),
            torch.randn(3, 4, device=device),
        )
        module = copy.deepcopy(export(model, (x,), strict=strict).module())
        self.assertEqual(module.eval()(x), model.eval()(x))


instantiate_device_type_tests(TestTracedModes, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
