# Owner(s): ["oncall: export"]

import copy
import io
import pickle
import subprocess
import sys

from reexport_utils import AUTO, module_of, Parity, refuses, reloaded, Stateful

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export, FlatArgsAdapter, unflatten
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def torch_saved(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


PICKLERS = {
    "pickle": pickled,
    "save": torch_saved,
    "copy_between": lambda module: pickled(copy.deepcopy(pickled(module))),
}


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, shift):
        self.calls.add_(1)
        y = self.inner(x) + shift * self.calls
        return {"y": torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))}


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Counter()
        self.head = torch.nn.Linear(3, 3)
        self.head.weight = self.block.inner[0].weight

    def forward(self, x):
        y = self.block(x, shift=x)["y"]
        return self.head(self.block(y, shift=x * 2)["y"])


class Sequential(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Stateful()

    def forward(self, x):
        return self.block(self.block(x)[1:])


class DropLast(FlatArgsAdapter):
    def adapt(self, target_spec, input_spec, input_args, metadata=None, obj=None):
        return input_args[:-1]


class TestUnflattenedPickles(TestCase):
    @parametrize("how", PICKLERS)
    @parametrize("preserved", [(), ("block",)])
    @parametrize("cls", [Twice, Sequential])
    def test_computes_the_same(self, device, how, preserved, cls):
        model, x = cls().to(device), torch.randn(4, 3, device=device)
        program = export(
            model,
            (x,),
            dynamic_shapes=({0: Dim("n", min=3, max=9)},),
            preserve_module_call_signature=preserved,
        )
        module = unflatten(program)
        loaded = PICKLERS[how](module)
        self.assertEqual(loaded.state_dict(), module.state_dict())
        self.assertEqual(len([*loaded.parameters()]), len([*module.parameters()]))
        for x in torch.randn(2, 7, 3, device=device):
            self.assertEqual(loaded(x), model(x))
        with refuses(self):
            loaded(torch.randn(10, 3, device=device))

    @parametrize("how", PICKLERS)
    def test_checks_hold(self, device, how):
        def forward(self, x, count):
            n = count.item()
            torch._check(n >= 2)
            return self.parity(x) * n

        x, two = torch.randn(4, device=device), torch.tensor(2)
        model = module_of(forward, parity=Parity())
        program = reloaded(export(model, (x, two), dynamic_shapes=(AUTO, None)))
        loaded = PICKLERS[how](unflatten(program))
        self.assertEqual(loaded(x[:2], two), model(x[:2], two))
        with refuses(self, "Guard failed"):
            loaded(x[:3], two)
        with refuses(self, "Runtime assertion"):
            loaded(x, two - 1)
        loaded.validate_inputs = False
        self.assertEqual(PICKLERS[how](loaded)(x[:3], two), (x[:3] + 1) * 2)

    @parametrize("strict", [False, True])
    def test_exports_again(self, device, strict):
        model, x = Sequential().to(device), torch.randn(4, 3, device=device)
        loaded = pickled(unflatten(export(model, (x,))))
        self.assertEqual(export(loaded, (x,), strict=strict).module()(x), model(x))

    def test_submodule(self, device):
        model, x = module_of(lambda self, x: self.a(x), a=Stateful()), torch.ones(2, 3)
        model, x = model.to(device), x.to(device)
        program = export(model, (x,), preserve_module_call_signature=("a",))
        self.assertEqual(pickled(unflatten(program).a)(x), model(x))

    @parametrize("copier", [pickled, copy.deepcopy], name_fn=lambda f: f.__name__)
    def test_adapter(self, device, copier):
        x = torch.randn(4, device=device)
        module = unflatten(export(Parity(), (x,)), DropLast())
        other = copier(module)
        self.assertEqual(other(x, "extra"), x + 1)
        self.assertEqual((other.adapted, module.adapted), (True, False))

    def test_fresh_process(self, device):
        model, x = Twice().to(device), torch.randn(4, 3, device=device)
        module = unflatten(export(model, (x,), dynamic_shapes=(AUTO,)))
        data = pickle.dumps((module, x[:3], model(x[:3]).detach()))
        script = (
            "import pickle, sys, torch\n"
            "module, x, expected = pickle.load(sys.stdin.buffer)\n"
            "torch.testing.assert_close(module(x), expected)\n"
        )
        subprocess.run([sys.executable, "-c", script], input=data, check=True)

    def test_pin_a_copy_keeps_metadata(self, device):
        module = unflatten(export(Parity(), (torch.ones(2, device=device),)))
        for other in (copy.copy(module), copy.deepcopy(module)):
            self.assertIn("val", other.graph.find_nodes(op="placeholder")[0].meta)


instantiate_device_type_tests(
    TestUnflattenedPickles, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
