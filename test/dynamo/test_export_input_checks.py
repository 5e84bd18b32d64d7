# Owner(s): ["oncall: export"]

from reexport_utils import AUTO, module_of, Parity, refuses, reloaded

import torch
from torch._dynamo.exc import UserError
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def without_examples(ep):
    ep.example_inputs = None
    return ep.module()


def from_torchao(ep):
    return eval(compile("ep.module()", "torchao/quantize.py", "eval"), {"ep": ep})


ROUTES = {
    "default": lambda ep: ep.module(),
    "hook": lambda ep: ep.module(check_guards=False),
    "no_examples": without_examples,
    "torchao": from_torchao,
}
HOOK_ROUTES = ["hook", "no_examples", "torchao"]


class TestInputChecks(TestCase):
    def parity(self, device):
        x = torch.randn(4, device=device)
        return export(Parity(), (x,), dynamic_shapes=(AUTO,)), x

    @parametrize("route", HOOK_ROUTES)
    def test_hook_checks_guards(self, device, route):
        ep, x = self.parity(device)
        module = ROUTES[route](ep)
        self.assertFalse(module.graph.find_nodes(op="call_module"))
        self.assertEqual(module(x[:2]), x[:2] + 1)
        with refuses(self):
            module(x[:3])

    @parametrize("route", HOOK_ROUTES)
    @parametrize("strict", [False, True])
    def test_retrace_inherits_from_hook(self, device, route, strict):
        ep, x = self.parity(device)
        module = ROUTES[route](ep)
        again = export(module, (x,), dynamic_shapes=(AUTO,), strict=strict).module()
        self.assertEqual(again(x[:2]), x[:2] + 1)
        with refuses(self):
            again(x[:3])
        with self.assertRaisesRegex(UserError, "Constraints violated"):
            export(module, (x,), dynamic_shapes=({0: Dim("n")},), strict=strict)

    def test_compile_inherits_from_hook(self, device):
        ep, x = self.parity(device)
        module = ep.module(check_guards=False)
        compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=True)
        self.assertEqual(compiled(x), x + 1)
        with refuses(self):
            compiled(x[:3])

    @parametrize("route", ["default", "hook"])
    def test_validate_inputs_is_the_way_out(self, device, route):
        ep, x = self.parity(device)
        module = ROUTES[route](ep)
        module.validate_inputs = False
        self.assertEqual(module(x[:3]), x[:3] + 1)
        again = export(module, (x,), dynamic_shapes=({0: Dim("n")},), strict=True)
        self.assertEqual(again.module()(x[:3]), x[:3] + 1)
        module.validate_inputs = True
        with refuses(self):
            module(x[:3])

    @parametrize("kind", ["rank", "scalar", "none", "float", "dynamic_float"])
    @parametrize("retrace", [None, "nonstrict", "strict"])
    def test_wrong_kind_of_input(self, device, kind, retrace):
        x = torch.arange(4, device=device)
        forward, good, bad, message = {
            "rank": (
                lambda _, x, y: x * y.dim(),
                x + 1,
                x.expand(4, 4),
                r"y.dim\(\) == 1",
            ),
            "scalar": (lambda _, x, y: x * y.dim(), x.sum(), x, r"y.dim\(\) == 0"),
            "none": (
                lambda _, x, y: x + 1 if y is None else x + y,
                None,
                x,
                "y is None",
            ),
            "float": (lambda _, x, y: x * y, 3, 3.0, "y is an int"),
            "dynamic_float": (lambda _, x, y: x * y, 3, 3.5, "y is an int"),
        }[kind]
        shapes = (None, Dim.AUTO) if kind == "dynamic_float" else None
        model = module = module_of(forward)
        for strict in [False] if retrace is None else [False, retrace == "strict"]:
            module = export(
                module, (x, good), dynamic_shapes=shapes, strict=strict
            ).module()
        self.assertEqual(module(x, good), model(x, good))
        with refuses(self, message):
            module(x, bad)

    @parametrize("route", ["default", "hook"])
    def test_pin_what_people_rely_on(self, device, route):
        x = torch.randn(4, 3, device=device)
        model = module_of(lambda self, x: x * 2)
        module = ROUTES[route](export(model, (x,), dynamic_shapes=({0: Dim("n")},)))
        for other in (x[:1], x.double(), x.long(), x.cpu(), torch.nn.Parameter(x)):
            self.assertEqual(module(other), other * 2)

    def test_pin_hook_checks_the_form_of_a_derived_dim(self, device):
        x, shapes = torch.randn(7, device=device), ({0: 2 * Dim("n") + 1},)
        ep = export(module_of(lambda self, x: x + 1), (x,), dynamic_shapes=shapes)
        module = ep.module(check_guards=False)
        self.assertEqual(module(x[:5]), x[:5] + 1)
        with self.assertRaisesRegex(RuntimeError, "to be of the form"):
            module(x[:6])

    @parametrize("exported, given", [(3.0, 3), (1, True)])
    def test_number_of_another_type(self, device, exported, given):
        model = module_of(lambda self, x, n: x * n)
        x = torch.ones(2, device=device)
        self.assertEqual(export(model, (x, exported)).module()(x, given), x * given)
        module = export(model, (x.bool(), exported)).module()
        with refuses(self, f"n is a {type(exported).__name__}"):
            module(x.bool(), given)

    def test_saved_guard_that_names_no_input(self, device):
        x = torch.ones(2, device=device)
        ep = export(module_of(lambda self, x: x * 2), (x,))
        ep._guards_code = ["L['gone'].size()[0] > 1"]
        module = reloaded(reloaded(ep)).module()
        with refuses(self, r"L\['gone'\].* names no input"):
            module(x)
        module.validate_inputs = False
        self.assertEqual(module(x), x * 2)

    def test_pin_symbolic_trace(self, device):
        x = torch.randn(4, device=device)
        model = module_of(lambda self, x, mask, n: x * n)
        traced = torch.fx.symbolic_trace(export(model, (x, None, 3)).module())
        self.assertEqual(traced(x, None, 3), x * 3)
        with refuses(self):
            traced(x[:3], None, 3)

    @parametrize(
        "text",
        ["it's", "a \"b\" 'c'", "a\\nb", "a\nb", "') or print('"],
        name_fn=lambda t: t.encode().hex(),
    )
    def test_text_stays_data(self, device, text):
        x = torch.randn(4, device=device)
        module = module_of(lambda self, x, s: x + len(s))
        for strict in (False, True):
            module = export(module, (x, text), strict=strict).module()
            self.assertEqual(module(x, text), x + len(text))
            with refuses(self):
                module(x, text + " ")

    def test_pin_nan_input_is_one_graph(self, device):
        x, nan = torch.randn(4, device=device), float("nan")
        module = export(module_of(lambda self, x, v: x * v), (x, nan)).module()
        compiled = torch.compile(module, backend="eager", fullgraph=True)
        self.assertEqual(compiled(x, float("nan")), x * nan)
        with refuses(self):
            module(x, 1.0)

    @parametrize("strict", [False, True])
    def test_either_guard_is_not_narrowed(self, device, strict):
        def forward(self, x, y):
            return x.sum() if (x.shape[0] > 3) | (y.shape[0] > 3) else y.sum()

        long, short = torch.randn(5, device=device), torch.randn(2, device=device)
        module = module_of(forward)
        for _ in range(2):
            ep = export(
                module, (long, short), dynamic_shapes=(AUTO, AUTO), strict=strict
            )
            module = ep.module()
        self.assertEqual(module(short, long), short.sum())
        with refuses(self):
            module(short, short)

    @parametrize("route", ["default", "hook"])
    @parametrize("strict", [False, True])
    def test_data_dependent_size_is_asserted(self, device, route, strict):
        inner = ROUTES[route](self.parity(device)[0])
        module = module_of(lambda self, x: self.inner(x[x > 0]), inner=inner)
        x, sizes = torch.tensor([1.0, 2, -1, -2], device=device), set()
        for _ in range(3):
            ep = export(module, (x,), strict=strict)
            sizes.add(len(ep.graph.nodes))
            module = ep.module()
        self.assertEqual(len(sizes), 1)
        self.assertEqual(module(x.abs()), x.abs() + 1)
        with refuses(self, "Runtime assertion"):
            module(x + 1.5)


instantiate_device_type_tests(TestInputChecks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
