"""For tests of a backward that cannot be compiled."""

import warnings

from compiled_autograd_utils import CompiledAutogradTestCase

import torch
from torch._dynamo.utils import counters


class FallbackTestCase(CompiledAutogradTestCase):
    def assertFallsBack(self, job, cause, times=1, context=None):
        """job(context) gives eager's result, with one warning that matches `cause`."""
        torch.manual_seed(0)
        expected = job(torch.compiler.compiled_autograd(enabled=False))
        torch.manual_seed(0)
        compiler = torch.compile(backend="aot_eager")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = job(context or torch.compiler.compiled_autograd(compiler))
        self.assertEqual(actual, expected)
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], times)
        (warning,) = (w for w in caught if "Compiled autograd" in str(w.message))
        self.assertRegex(str(warning.message), cause)
        self.assertEqual(warning.filename, job.__code__.co_filename)
