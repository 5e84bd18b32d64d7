# Owner(s): ["oncall: export"]

import copy

from reexport_utils import AUTO, module_of, refuses, reloaded

import torch
from torch._dynamo.exc import UserError
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import AdditionalInputs, Dim, export, ShapesCollection, unflatten
from torch.fx.experimental.dynamic_spec import ShapesSpec, ShapeVar, TensorSpec
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


N = Dim("n", max=20)
ROWS = {0: N}


def pair(self, x, y):
    return x - y


def keywords(self, x, *, y, scale):
    return (x - y) * scale


def tuple_input(self, xs):
    return xs[0] - xs[-1] * 2


def nested(self, batch, n):
    return batch["x"] - batch["rest"][0] * n


def variadic(self, x, *rest, **options):
    return x - rest[0] * options["y"]


def named_args(self, args):
    return args * 2


# The forward, its inputs given a maker of tensors, and the specs that it takes.
CASES = {
    "pair": (
        pair,
        lambda t: ((t(), t()), {}),
        [(ROWS, ROWS), [(N,), AUTO], {"y": ROWS, "x": ROWS}],
    ),
    "keywords": (
        keywords,
        lambda t: ((t(),), {"y": t(), "scale": 2}),
        [(ROWS, ROWS, None), {"x": ROWS, "scale": None, "y": ROWS}],
    ),
    "only_keywords": (pair, lambda t: ((), {"x": t(), "y": t()}), [(ROWS, ROWS)]),
    "tuple": (
        tuple_input,
        lambda t: (((t(), t()),), {}),
        [((ROWS, ROWS),), {"xs": (ROWS, ROWS)}],
    ),
    "tuple_of_one": (tuple_input, lambda t: (((t(),),), {}), [((ROWS,),), (((N,),),)]),
    "nested": (
        nested,
        lambda t: (({"x": t(), "rest": [t()]}, len(t())), {}),
        [{"batch": {"x": ROWS, "rest": [ROWS]}, "n": Dim.DYNAMIC}],
    ),
    "variadic": (
        variadic,
        lambda t: ((t(), t()), {"y": t()}),
        [{"x": ROWS, "rest": (ROWS,), "options": {"y": ROWS}}],
    ),
    "named_args": (named_args, lambda t: ((t(),), {}), [{"args": ROWS}, ((N,),)]),
}


class TestUnflattenedShapes(TestCase):
    def pair(self, device, shapes=(ROWS, ROWS)):
        args = torch.randn(4, device=device), torch.randn(4, device=device)
        return unflatten(export(module_of(pair), args, dynamic_shapes=shapes)), args

    def assertDynamic(self, program, device):
        x, y = torch.randn(2, 9, device=device)
        self.assertEqual(program.module()(x, y), x - y)

    @parametrize("case", CASES)
    @parametrize("strict", [False, True])
    def test_first_spec(self, device, case, strict):
        forward, inputs, specs = CASES[case]
        model = module_of(forward)
        args, kwargs = inputs(lambda: torch.randn(4, device=device))
        other_args, other_kwargs = inputs(lambda: torch.randn(9, device=device))
        for shapes in specs:
            program = export(model, args, kwargs, dynamic_shapes=shapes)
            for _ in range(2):
                module = unflatten(program)
                program = export(
                    module, args, kwargs, dynamic_shapes=shapes, strict=strict
                )
                self.assertEqual(
                    program.module()(*other_args, **other_kwargs),
                    model(*other_args, **other_kwargs),
                )

    def test_keywords_in_another_order(self, device):
        x, shapes = torch.randn(4, device=device), (ROWS, ROWS, None)
        kwargs = {"y": x * 3, "scale": 2}
        first = export(module_of(keywords), (x,), kwargs, dynamic_shapes=shapes)
        kwargs = dict(reversed(kwargs.items()))
        again = export(unflatten(first), (x,), kwargs, dynamic_shapes=shapes).module()
        self.assertEqual(again(x[:3], y=x[1:], scale=2), (x[:3] - x[1:]) * 2)

    def test_loaded_and_copied(self, device):
        (_, args), shapes = self.pair(device), {"x": ROWS, "y": ROWS}
        loaded = reloaded(export(module_of(pair), args, dynamic_shapes=shapes))
        module = copy.deepcopy(unflatten(loaded))
        again = reloaded(export(module, args, dynamic_shapes=shapes))
        self.assertDynamic(again, device)
        with refuses(self):
            again.module()(*torch.ones(2, 21, device=device))

    @parametrize("strict", [False, True])
    def test_shapes_spec(self, device, strict):
        n = ShapeVar("n")
        shapes = ShapesSpec({"x": TensorSpec([n]), "y": TensorSpec([n])})
        module, args = self.pair(device, shapes)
        again = export(module, args, dynamic_shapes=shapes, strict=strict)
        self.assertDynamic(again, device)

    def test_error_names_the_inputs(self, device):
        module, args = self.pair(device)
        with self.assertRaisesRegex(UserError, r"arg names \['x', 'y'\]"):
            export(module, args, dynamic_shapes={"x": ROWS, "z": ROWS})

    @parametrize("strict", [False, True])
    def test_pin_specs_that_follow_forward(self, device, strict):
        module, args = self.pair(device)
        collection, additional = ShapesCollection(), AdditionalInputs()
        collection[args[0]] = collection[args[1]] = ROWS
        additional.add(tuple(torch.ones(2, 5, device=device)))
        for shapes in (((ROWS, ROWS),), {"args": (ROWS, ROWS)}, collection, additional):
            again = export(module, args, dynamic_shapes=shapes, strict=strict)
            self.assertDynamic(again, device)
            self.assertIn("args_0, args_1", again.module().code)


instantiate_device_type_tests(
    TestUnflattenedShapes, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
