# Owner(s): ["module: dynamic shapes"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx.experimental._branch_scope import branch_scope
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true


class TestBranchScope(TestCase):
    def test_fact_about_an_outer_symbol_ends_with_the_branch(self):
        env = ShapeEnv()
        n = env.create_unbacked_symint()
        for fact in (lambda: n <= 2), (lambda: n == 7), (lambda: n % 4 == 0):
            with branch_scope(env) as scope:
                torch._check(fact())
                self.assertTrue(statically_known_true(fact()))
                self.assertEqual(len(scope.asserts), 1)
            self.assertFalse(statically_known_true(fact()))
        self.assertFalse(any(env.deferred_runtime_asserts.values()))

    def test_fact_about_its_own_symbol_stays(self):
        env = ShapeEnv()
        with branch_scope(env):
            n = env.create_unbacked_symint()
            torch._check(n <= 2)
        self.assertTrue(statically_known_true(n <= 2))


if __name__ == "__main__":
    run_tests()
