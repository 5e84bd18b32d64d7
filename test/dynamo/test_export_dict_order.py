# Owner(s): ["oncall: export"]

import dataclasses

from reexport_utils import module_of, refuses

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export, unflatten
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@dataclasses.dataclass
class Box:
    items: dict


torch.export.register_dataclass(Box, serialized_type_name="test_dict_order.Box")

ROUTES = {
    "module": lambda ep, args: ep.module(),
    "hook": lambda ep, args: ep.module(check_guards=False),
    "unflatten": lambda ep, args: unflatten(ep),
    "nonstrict": lambda ep, args: export(ep.module(), args).module(),
    "strict": lambda ep, args: export(ep.module(), args, strict=True).module(),
}


class TestDictOrder(TestCase):
    def setup_for(self, device):
        def forward(self, d, box):
            return (
                d["p"]["a"].sum()
                - d["p"]["b"].sum() * d["q"]
                + box.items["u"] / box.items["v"]
            )

        a, b = torch.randn(2, device=device), torch.randn(3, device=device)
        q, u, v = torch.randn(3, 4, device=device).unbind()
        example = ({"p": {"a": a, "b": b}, "q": q}, Box({"u": u, "v": v}))
        reordered = ({"q": q, "p": {"b": b, "a": a}}, Box({"v": v, "u": u}))
        model = module_of(forward)
        return model, export(model, example), example, reordered

    @parametrize("route", ROUTES)
    def test_nested_keys_in_any_order(self, device, route):
        model, ep, example, reordered = self.setup_for(device)
        module = ROUTES[route](ep, reordered)
        self.assertEqual(module(*reordered), model(*example))
        self.assertEqual(module(*example), model(*example))

    def test_pin_other_keys_are_refused(self, device):
        _, ep, (d, box), _ = self.setup_for(device)
        with refuses(self, "input tree spec"):
            ep.module()({"p": d["p"], "r": d["q"]}, box)


instantiate_device_type_tests(TestDictOrder, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
