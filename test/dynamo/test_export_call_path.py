# Owner(s): ["oncall: export"]

from unittest import mock

from reexport_utils import module_of, refuses

import torch
import torch.utils._pytree as pytree
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.fx._pytree import tree_flatten_spec
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestCallPath(TestCase):
    def exported(self, device, check_guards=True):
        x = torch.randn(3, device=device)
        model = module_of(lambda self, xs, *, d: xs[0] - xs[1][0] * d["k"])
        return export(model, ([x, (x + 1, None)],), {"d": {"k": 2}}).module(
            check_guards
        ), x

    @parametrize("check_guards", [False, True])
    def test_valid_call_builds_no_paths(self, device, check_guards):
        module, x = self.exported(device, check_guards)
        flatten = pytree.tree_flatten_with_path
        with mock.patch.object(pytree, "tree_flatten_with_path", wraps=flatten) as spy:
            self.assertEqual(module([x, (x, None)], d={"k": 2}), -x)
        spy.assert_not_called()

    def test_pin_other_structures_are_refused(self, device):
        module, x = self.exported(device)
        for xs, d in [
            ((x, (x, None)), {"k": 2}),
            ([x, (x, None), x], {"k": 2}),
            ([x, ([x], None)], {"k": 2}),
            ([[x], (x, None)], {"k": 2}),
            ([x, x], {"k": 2}),
            ([x, (x, None)], {"j": 2}),
            ([x, (x, None)], {"k": 2, "j": 2}),
        ]:
            with refuses(self, "input tree spec"):
                module(xs, d=d)

    def test_pin_flatten_by_spec(self, device):
        spec = pytree.tree_structure(([0, 0], {}, {"a": 0, "b": (0, [])}, [[], (0,)]))
        tree = [(1, 2, "extra"), {}, {"b": [4, []], "a": 3}, [[], [5]]]
        self.assertEqual(tree_flatten_spec(tree, spec), [1, 2, 3, 4, 5])


instantiate_device_type_tests(TestCallPath, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
