# Owner(s): ["oncall: export"]

import collections
import enum

from reexport_utils import AUTO, module_of, refuses, reloaded

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils._pytree import _register_namedtuple


Masks = collections.namedtuple("Masks", ["mask", "mask_ids"])
_register_namedtuple(Masks, serialized_type_name="test_guard_sources.Masks")


class Key(enum.Enum):
    IMAGE = 1


def branch(x):
    return x + 1 if x.shape[0] % 2 == 0 else x - 1


def in_dict(key):
    return (
        lambda self, y, d: branch(d[key]),
        lambda x, y: ((y, {key: x}), {}),
        {"y": AUTO, "d": {key: AUTO}},
        f"L['d'][{key!r}]",
    )


# forward, its arguments, their shapes, and what torch 2.16 calls x in a saved guard
SIGNATURES = {
    "quotes": in_dict("it's \"L['y']\" \\ \n"),
    "enum": in_dict(Key.IMAGE),
    "prefix": (
        lambda self, m: branch(m.mask_ids),
        lambda x, y: ((Masks(y, x),), {}),
        (Masks(AUTO, AUTO),),
        "L['m'].mask_ids",
    ),
    "varargs": (
        lambda self, *rest: branch(rest[1]),
        lambda x, y: ((y, x), {}),
        {"rest": (AUTO, AUTO)},
        "L['rest'][1]",
    ),
    "varkwargs": (
        lambda self, y, **more: branch(more["x"]),
        lambda x, y: ((y,), {"x": x}),
        {"y": AUTO, "more": {"x": AUTO}},
        "L['more']['x']",
    ),
}


class TestGuardSources(TestCase):
    def exported(self, kind, device, strict=False):
        forward, arguments, shapes, _ = SIGNATURES[kind]
        example = arguments(torch.ones(4, device=device), torch.ones(3, device=device))
        return export(
            module_of(forward), *example, dynamic_shapes=shapes, strict=strict
        )

    def check(self, module, kind, device):
        arguments = SIGNATURES[kind][1]
        even, odd = torch.randn(6, device=device), torch.randn(5, device=device)
        args, kwargs = arguments(even, odd)
        self.assertEqual(module(*args, **kwargs), even + 1)
        args, kwargs = arguments(odd, even)
        with refuses(self, "Guard failed"):
            module(*args, **kwargs)

    @parametrize("kind", SIGNATURES)
    def test_guard_names_a_flat_input(self, device, kind):
        ep = self.exported(kind, device)
        self.assertEqual(ep._guards_code, ["(L['flat_args'][1].size()[0] % 2) == 0"])
        self.check(ep.module(), kind, device)

    @parametrize("kind", ["quotes", "prefix", "varargs", "varkwargs"])
    @parametrize("example_inputs", [False, True])
    def test_guard_saved_by_path(self, device, kind, example_inputs):
        ep = self.exported(kind, device)
        ep._guards_code = [f"({SIGNATURES[kind][3]}.size()[0] % 2) == 0"]
        example = ep.example_inputs
        if not example_inputs:
            ep.example_inputs = None
        loaded = reloaded(ep)
        self.assertEqual(
            loaded._guards_code, ["(L['flat_args'][1].size()[0] % 2) == 0"]
        )
        loaded.example_inputs = example
        self.check(loaded.module(), kind, device)

    def test_message_names_the_input(self, device):
        module = self.exported("prefix", device, strict=True).module()
        x = torch.ones(3, device=device)
        self.assertExpectedRaisesInline(
            AssertionError,
            lambda: module(Masks(x, x)),
            """Guard failed: m.mask_ids.size()[0] % 2 == 0""",
        )


instantiate_device_type_tests(TestGuardSources, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
