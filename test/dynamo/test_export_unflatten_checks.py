# Owner(s): ["oncall: export"]

import copy

from reexport_utils import AUTO, Parity, refuses, Stateful

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export, unflatten
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestUnflattened(TestCase):
    def parity(self, device):
        x = torch.randn(4, device=device)
        return unflatten(export(Parity(), (x,), dynamic_shapes=(AUTO,))), x

    @parametrize("then", ["call", "copy", "nonstrict", "strict"])
    def test_guards_are_checked(self, device, then):
        module, x = self.parity(device)
        if then == "copy":
            module = copy.deepcopy(module)
        elif then != "call":
            strict, shapes = then == "strict", {"args": (AUTO,)}
            module = export(module, (x,), dynamic_shapes=shapes, strict=strict).module()
        self.assertEqual(module(x[:2]), x[:2] + 1)
        with refuses(self):
            module(x[:3])

    @parametrize("flag", ["validate_inputs", "check_input_constraints"])
    def test_pin_checks_can_be_turned_off(self, device, flag):
        module, x = self.parity(device)
        setattr(module, flag, False)
        self.assertEqual(module(x[:3]), x[:3] + 1)

    def test_compiles_as_one_graph(self, device):
        model, x = Stateful().to(device), torch.randn(9, 3, device=device)
        ep = export(model, (x[:4].clone(),), dynamic_shapes=({0: Dim("n", max=8)},))
        compiled = torch.compile(unflatten(ep), backend="eager", fullgraph=True)
        self.assertEqual(compiled(x[:5]), model(x[:5]))
        with refuses(self):
            compiled(x)


instantiate_device_type_tests(TestUnflattened, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
