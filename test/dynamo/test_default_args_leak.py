# Owner(s): ["module: dynamo"]

import gc
import weakref

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


@instantiate_parametrized_tests
class TestDefaultArguments(TestCase):
    @parametrize("keyword_only", [False, True])
    def test_default_of_an_inlined_function_is_freed(self, keyword_only):
        def run():
            scale, counter = torch.full((2,), 3.0), CompileCounter()

            def positional(x, scale=scale):
                return x * scale

            def keyword(x, *, scale=scale):
                return x * scale

            compiled = torch.compile(lambda fn, x: fn(x), backend=counter)
            result = compiled(keyword if keyword_only else positional, torch.ones(2))
            self.assertEqual((result, counter.frame_count), (scale, 1))
            return weakref.ref(scale)

        reference = run()
        torch._dynamo.reset()
        gc.collect()
        self.assertIsNone(reference())


if __name__ == "__main__":
    run_tests()
