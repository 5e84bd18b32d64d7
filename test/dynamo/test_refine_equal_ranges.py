# Owner(s): ["module: dynamic shapes"]

from unittest import mock

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.value_ranges import ValueRanges


class TestRefineEqualRanges(TestCase):
    def equate(self, *ranges):
        """The ranges of two symbols that were equated, and whether that was solved."""
        env = symbolic_shapes.ShapeEnv()
        a, b = (env.create_unbacked_symint() for _ in ranges)
        for symbol, (lower, upper) in zip((a, b), ranges):
            torch._check(symbol >= lower)
            torch._check(symbol <= upper)
        with mock.patch.object(
            symbolic_shapes, "try_solve", wraps=symbolic_shapes.try_solve
        ) as try_solve:
            env._refine_ranges((a == b).node.expr)
        return [env.var_to_range[s.node.expr] for s in (a, b)], try_solve.called

    def test_equal_ranges_are_not_solved(self):
        self.assertEqual(self.equate((2, 9), (2, 9)), ([ValueRanges(2, 9)] * 2, False))

    def test_pin_different_ranges_are_intersected(self):
        self.assertEqual(self.equate((2, 9), (4, 12)), ([ValueRanges(4, 9)] * 2, True))


if __name__ == "__main__":
    run_tests()
