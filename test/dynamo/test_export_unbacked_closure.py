# Owner(s): ["oncall: export"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class Model(torch.nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare = prepare

    def forward(self, x, count):
        n = count.item()
        self.prepare(n)
        return torch.cond(n <= 2, lambda t: t + n, lambda t: t * n, (x,))


class TestUnbackedClosure(TestCase):
    def test_branch_reads_a_value_from_outside(self, device):
        x = torch.arange(3.0, device=device)
        one, seven = torch.tensor(1, device=device), torch.tensor(7, device=device)
        module = export(Model(lambda n: None), (x, one), strict=False).module()
        self.assertEqual(module(x, one), x + 1)
        self.assertEqual(module(x, seven), x * 7)

    def test_range_of_an_earlier_export_is_not_reused(self, device):
        x, one = torch.arange(3.0, device=device), torch.tensor(1, device=device)
        export(Model(lambda n: torch._check(n >= 0)), (x, one), strict=False)
        module = export(Model(lambda n: None), (x, one), strict=False).module()
        self.assertEqual(module(x, -one), x - 1)


instantiate_device_type_tests(TestUnbackedClosure, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
