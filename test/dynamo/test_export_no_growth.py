# Owner(s): ["oncall: export"]

from reexport_utils import module_of

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestInputMutation(TestCase):
    @parametrize("strict", [False, True])
    @parametrize("returned", [False, True])
    def test_graph_does_not_grow(self, device, strict, returned):
        model = module = module_of(
            lambda self, x: x.mul_(3) if returned else x.mul_(3) + 1
        )
        x, sizes = torch.randn(4, device=device), []
        for _ in range(3):
            ep = export(module, (x.clone(),), strict=strict).run_decompositions()
            sizes.append(len(ep.graph.nodes))
            module = ep.module()
        self.assertEqual(sizes, sizes[:1] * 3)
        actual, expected = x.clone(), x.clone()
        self.assertEqual(module(actual), model(expected))
        self.assertEqual(actual, expected)

    def test_converted_constant_is_asserted_once(self, device):
        x = torch.randn(4, device=device)
        module, sizes = (
            module_of(lambda self, x: x + self.c.to(x.dtype), c=x.double()),
            [],
        )
        for _ in range(3):
            ep = export(module, (x,))
            sizes.append(len(ep.graph.nodes))
            module = ep.module()
        self.assertEqual(sizes, sizes[:1] * 3)

    def test_pin_copy_that_converts_stays(self, device):
        model = module_of(lambda self, x, y: x.copy_(y * 2) + 0)
        x, y = (
            torch.zeros(2, 3, dtype=torch.long, device=device),
            torch.rand(3, device=device),
        )
        module = export(model, (x.clone(), y)).run_decompositions().module()
        self.assertEqual(module(x.clone(), y), model(x.clone(), y))


instantiate_device_type_tests(TestInputMutation, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
