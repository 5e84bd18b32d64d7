# Owner(s): ["oncall: export"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export, ShapesCollection
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("offset", torch.full((3,), 5.0, device=device))

    def forward(self, left, others):
        return left - 2 * others["right"] + self.offset.sum()


class TestDistinctInputs(TestCase):
    def check(self, program, model, device, length=3):
        left, right = torch.randn(2, length, device=device)
        for ep in (program, program.run_decompositions()):
            self.assertEqual(
                ep.module()(left, {"right": right}), model(left, {"right": right})
            )

    @parametrize("strict", [False, True])
    def test_one_example_for_two_inputs(self, device, strict):
        model, t = Model(device), torch.ones(3, device=device)
        self.check(export(model, (t, {"right": t}), strict=strict), model, device)

    @parametrize("strict", [False, True])
    def test_buffer_as_an_example(self, device, strict):
        model = Model(device)
        args = model.offset, {"right": torch.ones(3, device=device)}
        self.check(export(model, args, strict=strict), model, device)

    def test_shapes_by_tensor_apply_to_both(self, device):
        model, t, shapes = (
            Model(device),
            torch.ones(3, device=device),
            ShapesCollection(),
        )
        shapes[t] = {0: Dim("n")}
        self.check(
            export(model, (t, {"right": t}), dynamic_shapes=shapes), model, device, 7
        )


instantiate_device_type_tests(TestDistinctInputs, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
