# Owner(s): ["module: inductor"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._library.effects import EffectType
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


kept = []


@torch.library.custom_op("test_effect_results::remember", mutates_args=())
def remember(x: torch.Tensor) -> torch.Tensor:
    kept.append(x + 1)
    return kept[-1]


remember.register_fake(torch.empty_like)
remember.register_effect(EffectType.ORDERED)


def pointwise(x, index):
    return remember(x).sin()


def scatter(x, index):
    return remember(x).index_put((index,), x[:2] * 5)


class TestEffectfulOpResults(TestCase):
    @parametrize("fn", [pointwise, scatter], name_fn=lambda fn: fn.__name__)
    def test_kept_result_is_not_overwritten(self, device, fn):
        x, index = torch.randn(8, device=device), torch.arange(2, device=device)
        expected = fn(x, index)
        self.assertEqual(torch.compile(fn, fullgraph=True)(x, index), expected)
        self.assertEqual(kept[-1], x + 1)


instantiate_device_type_tests(
    TestEffectfulOpResults, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
