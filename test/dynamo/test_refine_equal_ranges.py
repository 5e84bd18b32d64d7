# Owner(s): ["module: dynamic shapes"]

import sys

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.value_ranges import ValueRanges


def count_calls(fn):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return sum(event.endswith("call") for event in events)


class TestRefineEqualRanges(TestCase):
    def equate(self, *ranges):
        """The ranges of two symbols that were equated, and whether that took long."""
        env = symbolic_shapes.ShapeEnv()
        a, b = (env.create_unbacked_symint() for _ in ranges)
        for symbol, (lower, upper) in zip((a, b), ranges):
            torch._check(symbol >= lower)
            torch._check(symbol <= upper)
        equality = (a == b).node.expr
        calls = count_calls(lambda: env._refine_ranges(equality))
        return [env.var_to_range[s.node.expr] for s in (a, b)], calls > 500

    def test_equal_ranges_are_not_solved(self):
        self.assertEqual(self.equate((2, 9), (2, 9)), ([ValueRanges(2, 9)] * 2, False))

    def test_pin_different_ranges_are_intersected(self):
        self.assertEqual(self.equate((2, 9), (4, 12)), ([ValueRanges(4, 9)] * 2, True))


if __name__ == "__main__":
    run_tests()
