# Owner(s): ["oncall: export"]

from reexport_utils import module_of, refuses

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def rows(self, x, y):
    return (x.reshape(-1, 3) * 2).sum(1)


def columns(self, x, y):
    return [row - y for row in x.view(3, -1)]


class TestDerivedMinimum(TestCase):
    def exported(self, forward, device, strict):
        n = Dim("n", min=1, max=9)
        model = module_of(forward)
        example = (torch.randn(12, device=device), torch.randn(4, device=device))
        ep = export(model, example, dynamic_shapes=({0: 3 * n}, {0: n}), strict=strict)
        return model, ep, (torch.randn(3, device=device), torch.randn(1, device=device))

    @parametrize("forward", [rows, columns], name_fn=lambda f: f.__name__)
    def test_minimum_is_accepted(self, device, forward):
        for strict in (False, True):
            model, ep, smallest = self.exported(forward, device, strict)
            self.assertEqual(ep.module()(*smallest), model(*smallest))

    @parametrize("strict", [False, True])
    def test_pin_refused_where_the_graph_is_wrong(self, device, strict):
        def forward(self, x, y):
            x = x.view(-1, 3) * 2
            return x if x.shape[0] == 1 else -x

        _, ep, smallest = self.exported(forward, device, strict)
        with refuses(self):
            ep.module()(*smallest)


instantiate_device_type_tests(TestDerivedMinimum, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
