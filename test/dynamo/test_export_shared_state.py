# Owner(s): ["oncall: export"]

import io

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


ALIASES = {
    "same": lambda t: t,
    "rows": lambda t: t[1:],
    "column": lambda t: t[:, 1],
}


class Model(torch.nn.Module):
    def __init__(self, alias, written, device):
        super().__init__()
        self.register_buffer("whole", torch.zeros(3, 2, device=device))
        self.register_buffer("part", alias(self.whole))
        self.written = written

    def forward(self, x):
        with torch.no_grad():
            getattr(self, self.written)[0].add_(1)
        return self.whole * x + self.part.sum()


class TestSharedState(TestCase):
    @parametrize("alias", ALIASES)
    @parametrize("written", ["whole", "part"])
    def test_decompose(self, device, alias, written):
        for strict in (False, True):
            self.check(device, alias, written, strict)

    def check(self, device, alias, written, strict):
        x = torch.ones(2, device=device)
        model, reference = (Model(ALIASES[alias], written, device) for _ in range(2))
        program = export(model, (x,), strict=strict).run_decompositions()
        torch.export.save(program, saved := io.BytesIO())
        saved.seek(0)
        modules = program.module(), torch.export.load(saved).module()
        for _ in range(2):
            expected = reference(x)
            self.assertEqual([module(x) for module in modules], [expected, expected])
        self.assertEqual(model.state_dict(), reference.state_dict())

    def test_no_buffer_spans_the_others(self, device):
        model = Model(lambda t: t[1:], "part", device)
        model.whole = model.whole[:2]
        program = export(model, (torch.ones(2, device=device),))
        with self.assertRaisesRegex(
            RuntimeError, r"\['part', 'whole'\], which overlap"
        ):
            program.run_decompositions()

    def test_pin_state_that_is_only_read_stays_apart(self, device):
        model = Model(lambda t: t[1:], "count", device)
        model.register_buffer("count", torch.zeros(1, device=device))
        program = export(model, (torch.ones(2, device=device),)).run_decompositions()
        inputs = program.graph.find_nodes(op="placeholder")
        self.assertEqual([node.name for node in inputs if not node.users], [])


instantiate_device_type_tests(TestSharedState, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
