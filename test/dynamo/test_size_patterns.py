# Owner(s): ["module: compiled autograd"]

from torch._dynamo.backward.graph.sizes import covers, DynamicSizes, generalize, Symbol
from torch._dynamo.test_case import run_tests, TestCase


class TestSizePatterns(TestCase):
    def test_equal_sizes_share_a_symbol(self):
        sizes = DynamicSizes([8, 3, 8, 1, 5], used=range(4), static={3})
        self.assertTrue(sizes.pattern == (Symbol(0), 3, Symbol(0), 1))
        self.assertEqual(sizes.distinct([6, 3, 6, 1, 9]), [6])

    def test_coincidence_ends(self):
        sizes = DynamicSizes([8, 8, 3], used=range(3), static={3})
        self.assertEqual(sizes.distinct([8, 5, 3]), [8, 5])
        self.assertEqual(sizes.distinct([5, 5, 4]), [5, 5, 4])

    def test_generalized_pattern_covers_both(self):
        first, second = (8, 3, 8), (5, 3, 5)
        pattern = generalize(first, second)
        self.assertTrue(covers(pattern, first) and covers(pattern, second))
        self.assertFalse(covers(pattern, (5, 3, 8)))


if __name__ == "__main__":
    run_tests()
