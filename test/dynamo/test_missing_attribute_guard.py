# Owner(s): ["module: dynamo"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Options:
    pass


class Forwarder:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)


def with_except(options):
    try:
        return options.scale
    except AttributeError:
        return 1


READS = {
    "except": with_except,
    "forwarded_getattr": lambda options: getattr(Forwarder(options), "scale", 1),
    "forwarded_hasattr": lambda options: (
        5 if hasattr(Forwarder(options), "scale") else 1
    ),
}


class TestMissingAttributeGuard(TestCase):
    @parametrize("read", READS)
    def test_recompiles_when_the_attribute_appears(self, device, read):
        counter, options, x = CompileCounter(), Options(), torch.ones(2, device=device)
        fn = torch.compile(
            lambda x, options: x * READS[read](options), backend=counter, fullgraph=True
        )
        self.assertEqual([fn(x, options), fn(x, Options())], [x, x])
        self.assertEqual(counter.frame_count, 1)
        options.scale = 5
        self.assertEqual(fn(x, options), x * 5)
        self.assertEqual(counter.frame_count, 2)

    def test_pin_attribute_that_the_function_deletes(self, device):
        counter, options, x = CompileCounter(), Options(), torch.ones(2, device=device)

        @torch.compile(backend=counter, fullgraph=True)
        def fn(x, options):
            del options.scale
            return x * with_except(options)

        for _ in range(2):
            options.scale = 5
            self.assertEqual(fn(x, options), x)
        self.assertEqual(counter.frame_count, 1)


instantiate_device_type_tests(
    TestMissingAttributeGuard, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
