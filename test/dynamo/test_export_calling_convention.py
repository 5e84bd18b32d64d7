# Owner(s): ["oncall: export"]

import torch
from torch._dynamo.exc import UserError
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - b


class DifferenceOfItems(torch.nn.Module):
    def forward(self, items):
        return items[0]["a"] - items[0]["b"]


class TakesModule(torch.nn.Module):
    def forward(self, x, module):
        return module(x)


HOOKS = {
    "pre": lambda m: m.register_forward_pre_hook(lambda _, args: args[::-1]),
    "pre_with_kwargs": lambda m: m.register_forward_pre_hook(
        lambda _, args, kwargs: (args[::-1], kwargs), with_kwargs=True
    ),
    "post": lambda m: m.register_forward_hook(lambda _, args, out: out * args[0]),
}

SOURCES = {
    "exported": lambda model, *inputs: export(model, *inputs).module(),
    "symbolic_trace": lambda model, *inputs: torch.fx.symbolic_trace(model),
}


class TestReexportCalls(TestCase):
    def operands(self, device):
        return torch.randn(2, 4, device=device).unbind()

    @parametrize("source", SOURCES)
    def test_keywords_in_another_order(self, device, source):
        a, b = self.operands(device)
        module = SOURCES[source](Difference(), (), {"a": a, "b": b})
        again = export(module, (), {"b": b, "a": a}, strict=False).module()
        self.assertEqual(again(a=a, b=b), a - b)

    def test_dict_keys_in_another_order(self, device):
        a, b = self.operands(device)
        module = export(DifferenceOfItems(), ([{"a": a, "b": b}],)).module()
        again = export(module, ([{"b": b, "a": a}],), strict=False).module()
        self.assertEqual(again([{"a": a, "b": b}]), a - b)

    @parametrize("source", SOURCES)
    @parametrize("hook", HOOKS)
    def test_hooks_are_traced(self, device, source, hook):
        inputs = self.operands(device)
        module = SOURCES[source](Difference(), inputs)
        HOOKS[hook](module)
        again = export(module, inputs, strict=False).module()
        self.assertEqual(again(*inputs), module(*inputs))
        self.assertNotEqual(again(*inputs), Difference()(*inputs))
        self.assertNotIn("forward", vars(module))

    def test_pin_module_as_an_input(self, device):
        inputs = self.operands(device)[0], torch.nn.Linear(4, 4, device=device)
        module = export(TakesModule(), inputs, strict=False).module()
        again = export(module, inputs, strict=False).module()
        self.assertEqual(again(*inputs), TakesModule()(*inputs))

    def test_pin_export_again_through_dynamo(self, device):
        def inputs(size):
            return torch.randn(2, size, device=device).unbind()

        size = Dim("size", min=4)
        module = export(
            Difference(), inputs(5), dynamic_shapes=({0: size},) * 2
        ).module()
        again = export(module, inputs(5), dynamic_shapes=({0: size},) * 2, strict=True)
        a, b = inputs(6)
        self.assertEqual(again.module()(a, b), a - b)
        for checked in (module, again.module()):
            with self.assertRaisesRegex(AssertionError, r"a.size\(\)\[0\] >= 4"):
                checked(*inputs(3))
        with self.assertRaisesRegex(UserError, "Constraints violated"):
            looser = ({0: Dim("any")},) * 2
            export(module, inputs(5), dynamic_shapes=looser, strict=True)


instantiate_device_type_tests(TestReexportCalls, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
