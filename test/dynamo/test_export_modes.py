# Owner(s): ["oncall: export"]

from reexport_utils import reloaded

import torch
from torch import nn
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


ROUTES = {
    "direct": lambda ep: ep.module(),
    "loaded": lambda ep: reloaded(ep).run_decompositions().module(),
    "again": lambda ep: export(ep.module(), *ep.example_inputs).module(),
}


class TestModes(TestCase):
    @parametrize("route", ROUTES)
    @parametrize("training", [False, True])
    def test_parent_takes_the_exported_mode(self, device, route, training):
        model = nn.Sequential(nn.Dropout(1.0)).train(training)
        x = torch.ones(4, device=device)
        parent = nn.Sequential(nn.Dropout(1.0), ROUTES[route](export(model, (x,))))
        self.assertIs(parent.train(training), parent)
        self.assertEqual({m.training for m in parent.modules()}, {training})
        self.assertEqual(parent(x), model(x))
        with self.assertRaisesRegex(NotImplementedError, "not exported with all of it"):
            parent.train(not training)

    @parametrize("method", ["train", "eval"])
    def test_pin_mixed_modes_take_neither(self, device, method):
        model = nn.Sequential(nn.Dropout().eval(), nn.Dropout())
        module = export(model, (torch.ones(4, device=device),)).module()
        with self.assertRaisesRegex(NotImplementedError, rf"Calling {method}\(\)"):
            getattr(module, method)()


instantiate_device_type_tests(TestModes, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
