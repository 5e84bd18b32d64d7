# Owner(s): ["oncall: export"]

import copy
import io
import pickle

from reexport_utils import AUTO, module_of, Parity, refuses, Stateful

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def torch_saved(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "save": torch_saved,
}


def double_output(module, args, output):
    return output * 2


class TestCopies(TestCase):
    @parametrize("how", COPIERS)
    def test_state_and_hooks(self, device, how):
        model, x = Stateful().to(device), torch.randn(4, 3, device=device)
        module = export(model, (x,)).module()
        module.register_forward_hook(double_output)
        other = COPIERS[how](module)
        self.assertEqual(other.state_dict(), model.state_dict())
        self.assertEqual(other(x), model(x) * 2)
        self.assertEqual(other.code, module.code)
        with refuses(self, "input tree spec"):
            other([x])

    @parametrize("how", COPIERS)
    @parametrize("check_guards", [False, True])
    def test_checks_are_its_own(self, device, how, check_guards):
        x = torch.randn(4, device=device)
        module = export(Parity(), (x,), dynamic_shapes=(AUTO,)).module(check_guards)
        other, unchecked = COPIERS[how](module), COPIERS[how](module)
        unchecked.validate_inputs = False
        self.assertEqual(COPIERS[how](unchecked)(x[:3]), x[:3] + 1)
        again = export(other, (x,), dynamic_shapes=(AUTO,)).module()
        for checked in (module, other, again):
            with refuses(self):
                checked(x[:3])

    @parametrize("strict", [False, True])
    def test_pickle_keeps_subgraphs_and_paths(self, device, strict):
        def forward(self, x, *, flag):
            return {"y": torch.cond(flag, torch.sin, torch.cos, (self.inner(x),))}

        model = module_of(forward, inner=Stateful().to(device))
        x, flag = torch.randn(4, 3, device=device), torch.tensor(False)
        module = COPIERS["pickle"](export(model, (x,), {"flag": flag}).module())
        again = export(module, (x,), {"flag": flag}, strict=strict)
        self.assertEqual(again.module()(x, flag=~flag), model(x, flag=~flag))
        (relu,) = again.graph.find_nodes(
            op="call_function", target=torch.ops.aten.relu.default
        )
        self.assertEqual(
            list(relu.meta["nn_module_stack"].values())[-1][0], "inner.body.1"
        )

    def test_pickle_keeps_the_mode(self, device):
        x = torch.ones(4, device=device)
        module = export(torch.nn.Dropout(1.0).eval(), (x,)).module()
        loaded = pickle.loads(pickle.dumps(module))
        self.assertEqual(loaded.eval()(x), x)
        with self.assertRaisesRegex(NotImplementedError, "not exported with all of it"):
            loaded.train()

    def test_pin_a_copy_takes_eval(self, device):
        module = export(Parity(), (torch.ones(2, device=device),)).module()
        self.assertFalse(copy.deepcopy(module).eval().training)


instantiate_device_type_tests(TestCopies, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
