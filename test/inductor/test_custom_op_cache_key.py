# Owner(s): ["module: inductor"]

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.library import _scoped_library
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestCustomOpCacheKey(TestCase):
    def hits(self, device, aot_cache, fn, schema, kernel, fake):
        """Defines the op anew, compares with eager, and says whether Inductor hit."""
        torch._dynamo.reset()
        counters.clear()
        with (
            _scoped_library("cache_key", "FRAGMENT") as lib,
            torch._functorch.config.patch(enable_autograd_cache=aot_cache),
        ):
            lib.define("op" + schema)
            lib.impl("op", kernel, "CompositeExplicitAutograd")
            torch.library.register_fake("cache_key::op", fake, lib=lib)
            x = torch.arange(6.0, device=device).view(2, 3)
            expected = fn(x.clone())
            self.assertEqual(torch.compile(fn, fullgraph=True)(x), expected)
        return counters["inductor"]["fxgraph_cache_hit"] == 1

    @parametrize("aot_cache", [False, True])
    def test_fake_kernel(self, device, aot_cache):
        def fn(x):
            return torch.ops.cache_key.op(x) + 1

        def hits(kernel):
            schema = "(Tensor x) -> Tensor"
            return self.hits(device, aot_cache, fn, schema, kernel, kernel)

        self.assertFalse(hits(lambda x: x * 2))
        self.assertTrue(hits(lambda x: x * 3))
        self.assertFalse(hits(lambda x: x.double()))
        self.assertFalse(hits(lambda x: x.t().contiguous().t()))

    def test_schema(self, device):
        def fn(x):
            y = x * 2
            return y * 3 + torch.ops.cache_key.op(y) + y

        def hits(schema, kernel):
            return self.hits(device, True, fn, schema, kernel, torch.empty_like)

        def write(x):
            return x.add_(1).clone()

        self.assertFalse(hits("(Tensor x) -> Tensor", torch.clone))
        self.assertFalse(hits("(Tensor(a!) x) -> Tensor", write))
        self.assertTrue(hits("(Tensor(a!) x) -> Tensor", write))


instantiate_device_type_tests(TestCustomOpCacheKey, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
