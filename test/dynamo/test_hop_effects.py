# Owner(s): ["module: higher order operators"]

import torch
from torch import Tensor
from torch._dynamo.test_case import run_tests, TestCase
from torch._higher_order_ops import map as map_op
from torch._library.effects import EffectType
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("hop_effects_test::log", mutates_args=())
def log(x: Tensor) -> None:
    pass


@torch.library.custom_op("hop_effects_test::sin", mutates_args=())
def sin(x: Tensor) -> Tensor:
    return x.sin()


def backward(ctx, grad):
    log(grad)
    return grad * 2


log.register_fake(lambda x: None)
log.register_effect(EffectType.ORDERED)
sin.register_fake(torch.empty_like)
sin.register_autograd(backward)
region = torch.compiler.nested_compile_region(lambda x: sin(x))

MODELS = {
    "cond": lambda x: torch.cond(x.sum() > 0, lambda t: sin(t), lambda t: -t, (x,)),
    "map": lambda x: map_op(lambda t: sin(t), x),
    "region": lambda x: region(region(x)),
}


class TestEffectsInBodies(TestCase):
    @parametrize("model", MODELS)
    def test_an_effect_in_the_backward_is_named(self, device, model):
        x = torch.ones(2, 2, device=device, requires_grad=True)
        compiled = torch.compile(MODELS[model], backend="aot_eager", fullgraph=True)
        with self.assertRaisesRegex(RuntimeError, "hop_effects_test.log.* side effect"):
            compiled(x).sum().backward()


instantiate_device_type_tests(TestEffectsInBodies, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
