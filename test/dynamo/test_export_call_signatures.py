# Owner(s): ["oncall: export"]

from reexport_utils import module_of, reloaded

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export, unflatten
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Block(torch.nn.Module):
    def __init__(self, sign=1):
        super().__init__()
        self.sign = sign

    def forward(self, pair, *, scale):
        return {"y": (pair[0] - pair[1]) * scale * self.sign}


def calls_twice(self, x):
    y = self.block((x, x.cos()), scale=2)["y"]
    return self.block((y + 1, self.weight), scale=2)["y"].sin()


class TestPreservedSignatures(TestCase):
    def model(self, weight, sign=1):
        return module_of(calls_twice, block=Block(sign), weight=weight)

    def preserved(self, device):
        x = torch.randn(3, device=device)
        weight = torch.nn.Parameter(x + 1)
        ep = export(self.model(weight), (x,), preserve_module_call_signature=("block",))
        return reloaded(ep).module(), weight, x

    @parametrize("strict", [False, True])
    def test_module_can_be_swapped_after_a_retrace(self, device, strict):
        module, weight, x = self.preserved(device)
        code = module.code
        ep = export(
            module, (x,), strict=strict, preserve_module_call_signature=("block",)
        )
        self.assertEqual(module.code, code)
        unflattened = unflatten(ep)
        self.assertEqual(unflattened(x), self.model(weight)(x))
        unflattened.set_submodule("block", Block(sign=-1))
        self.assertEqual(unflattened(x), self.model(weight, sign=-1)(x))

    @parametrize("strict", [False, True])
    def test_embedded_signatures_equal_the_eager_models(self, device, strict):
        def signatures(inner):
            model, keep = torch.nn.Sequential(inner), ("0.block",)
            ep = export(model, (x,), strict=strict, preserve_module_call_signature=keep)
            return {entry.fqn: repr(entry.signature) for entry in ep.module_call_graph}

        module, weight, x = self.preserved(device)
        self.assertEqual(signatures(module), signatures(self.model(weight)))

    def test_warns_if_the_first_export_did_not_preserve(self, device):
        x = torch.randn(3, device=device)
        module = export(self.model(torch.nn.Parameter(x + 1)), (x,)).module()
        with self.assertWarnsRegex(UserWarning, "call signature of 'block'"):
            export(module, (x,), preserve_module_call_signature=("block",))


instantiate_device_type_tests(
    TestPreservedSignatures, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
