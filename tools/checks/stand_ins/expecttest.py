"""As much of expecttest as the series' tests use, for a machine that cannot install it.

torch.testing._internal imports it. This one compares, and cannot update an expected text.
"""

import unittest
from collections.abc import Callable


ACCEPT = False


class TestCase(unittest.TestCase):
    def assertExpectedInline(self, actual: str, expect: str, skip: int = 0) -> None:
        self.assertMultiLineEqual(expect, actual)

    def assertExpectedRaisesInline(
        self, exc_type: type[Exception], call: Callable[[], object], expect: str
    ) -> None:
        with self.assertRaises(exc_type) as raised:
            call()
        self.assertExpectedInline(str(raised.exception), expect)
