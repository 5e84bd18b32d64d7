# Owner(s): ["oncall: export"]

import copy
import os
import pickle

from hypothesis import given, HealthCheck, seed, settings, strategies as st
from reexport_utils import AUTO, REFUSAL, reloaded

import torch
from torch._dynamo.exc import UserError
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import Dim, export, unflatten
from torch.testing._internal.common_device_type import instantiate_device_type_tests


EXAMPLES = int(os.environ.get("REEXPORT_EXAMPLES", "12"))
LENGTHS = range(2, 14)

CONDITIONS = {
    "none": lambda n, m: True,
    "parity": lambda n, m: n % 2 == 0,
    "threshold": lambda n, m: n > 4,
    "longer": lambda n, m: n > m,
    "either": lambda n, m: (n > 7) | (m > 3),
    "double": lambda n, m: n == 2 * m,
}
SHAPES = {
    "static": lambda: (None, None),
    "auto": lambda: ({0: Dim.AUTO}, {0: Dim.AUTO}),
    "half": lambda: ({0: Dim.AUTO}, None),
    "range": lambda: ({0: Dim.AUTO(min=5, max=10)}, {0: Dim.AUTO(max=6)}),
    "named": lambda: ({0: Dim("n", min=6, max=12)}, {0: Dim("m", min=4, max=5)}),
    "derived": lambda: ({0: 2 * Dim("k", min=3, max=6)}, {0: Dim("k", min=3, max=6)}),
}
COPIES = {
    "plain": lambda ep: ep.module(),
    "hook": lambda ep: ep.module(check_guards=False),
    "deepcopy": lambda ep: copy.deepcopy(ep.module(check_guards=False)),
    "pickle": lambda ep: pickle.loads(pickle.dumps(ep.module())),
    "unflatten": unflatten,
}
TRIPS = st.tuples(
    st.sampled_from(list(SHAPES)),
    st.booleans(),
    st.lists(st.sampled_from(["reload", "decompose"]), max_size=2),
    st.sampled_from(list(COPIES)),
    st.booleans(),
)


class Model(torch.nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition
        self.linear = torch.nn.Linear(2, 2)

    def forward(self, x, d):
        y = self.linear(x) / x.shape[0]
        m = d["it's"].shape[0]
        return (
            y + m if CONDITIONS[self.condition](x.shape[0], m) else y - d["it's"].sum()
        )


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, d):
        return self.inner(x, d)


class TestReexportProperties(TestCase):
    def accepted(self, module, model, device):
        """The lengths that the module takes, for each of which it must be right."""
        lengths = set()
        for n in LENGTHS:
            for m in LENGTHS[:6]:
                args = (
                    torch.randn(n, 2, device=device),
                    {"it's": torch.randn(m, device=device)},
                )
                try:
                    actual = module(*args)
                except (AssertionError, RuntimeError) as e:
                    self.assertRegex(str(e), REFUSAL)
                else:
                    torch.testing.assert_close(actual, model(*args))
                    lengths.add((n, m))
        return lengths

    def check(self, device, condition, trips):
        model = Model(condition).to(device)
        args = torch.randn(8, 2, device=device), {"it's": torch.randn(4, device=device)}
        # The first export is as dynamic as it can be, so every later one has a set of
        # lengths to be compared with.
        spec = AUTO, {"it's": AUTO}
        module = export(model, args, dynamic_shapes=spec).module()
        before, compared = self.accepted(module, model, device), 0
        for shapes, strict, steps, how, wrap in trips:
            x_shape, d_shape = SHAPES[shapes]()
            spec = (x_shape, {"it's": d_shape})
            if wrap:
                module = Wrapper(module)
            elif isinstance(module, torch.export.UnflattenedModule):
                spec = {"args": spec}
            try:
                ep = export(module, args, dynamic_shapes=spec, strict=strict)
            except UserError as e:
                self.assertIn(shapes, ("named", "derived"))
                self.assertRegex(str(e), "Constraints violated")
                continue
            except ValueError as e:
                self.assertEqual(shapes, "range")
                self.assertRegex(str(e), "conflicts between user-specified ranges")
                continue
            for step in steps:
                ep = reloaded(ep) if step == "reload" else ep.run_decompositions()
            module = COPIES[how](ep)
            after = self.accepted(module, model, device)
            self.assertIn((8, 4), after)
            self.assertLessEqual(after, before)
            before, compared = after, compared + 1
        return compared

    def test_chain_of_exports_never_accepts_more(self, device):
        compared = []

        @seed(0)
        @settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(
            st.sampled_from(list(CONDITIONS)), st.lists(TRIPS, min_size=1, max_size=2)
        )
        def run(condition, trips):
            compared.append(self.check(device, condition, trips))

        run()
        # An export may raise for a range that is too wide, but most must succeed.
        self.assertGreater(sum(compared), len(compared) // 2)


instantiate_device_type_tests(
    TestReexportProperties, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
