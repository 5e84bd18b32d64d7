# Owner(s): ["oncall: export"]

import copy
import pickle
import types

from reexport_utils import AUTO, module_of, Parity, refuses, Stateful

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def with_modes_disallowed(module):
    def _refuse(self, mode=True):
        raise NotImplementedError

    module.train = types.MethodType(_refuse, module)
    module.eval = types.MethodType(_refuse, module)
    return module


def rebuilt(module):
    """What torchao's prepare_pt2e and convert_pt2e do, besides editing the graph."""
    result = torch.fx.GraphModule(module, module.graph)
    result.meta.update(module.meta, observed={"relu"})
    return with_modes_disallowed(result)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


class TestRebuiltPickles(TestCase):
    @parametrize("copied", [False, True])
    def test_computes_and_checks_the_same(self, device, copied):
        def forward(self, batch, *, flag):
            x = self.parity(self.inner(batch["x"]))
            return {"y": torch.cond(flag, torch.sin, torch.cos, (x,))}

        model = module_of(forward, inner=Stateful().to(device), parity=Parity())
        x, flag = torch.randn(6, 3, device=device), torch.tensor(True)
        shapes = {"x": AUTO}, None
        program = export(model, ({"x": x},), {"flag": flag}, dynamic_shapes=shapes)
        module = rebuilt(program.module())
        loaded = pickled(copy.deepcopy(module) if copied else module)
        self.assertEqual(loaded.code, module.code)
        self.assertEqual(loaded.state_dict(), module.state_dict())
        self.assertEqual(loaded.meta["observed"], {"relu"})
        batch = {"x": x[:4]}
        self.assertEqual(loaded(batch, flag=~flag), model(batch, flag=~flag))
        with refuses(self):
            loaded({"x": x[:3]}, flag=flag)

    def test_op_without_inputs_runs_each_time(self, device):
        model = module_of(lambda self, x: x + torch.rand(8, device=device))
        x = torch.zeros(8, device=device)
        loaded = pickled(rebuilt(export(model, (x,)).module()))
        self.assertNotEqual(loaded(x), loaded(x))

    @parametrize("change", [rebuilt, with_modes_disallowed], lambda f: f.__name__)
    def test_modes(self, device, change):
        x = torch.ones(8, device=device)
        module = change(export(torch.nn.Dropout().eval(), (x,)).module())
        loaded = pickled(pickled(module))
        self.assertEqual(loaded.eval()(x), x)
        with self.assertRaises(NotImplementedError):
            loaded.train()


instantiate_device_type_tests(TestRebuiltPickles, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
