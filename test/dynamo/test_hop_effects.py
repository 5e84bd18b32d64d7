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


@torch.library.custom_op("hop_effects_test::tally_", mutates_args=["total"])
def tally_(total: Tensor, grad: Tensor) -> None:
    total.add_(grad.sum())


@torch.library.custom_op("hop_effects_test::watched", mutates_args=())
def watched(x: Tensor, total: Tensor) -> Tensor:
    return x.clone()


watched.register_fake(lambda x, total: torch.empty_like(x))
watched.register_autograd(
    lambda ctx, grad: (grad * 2, tally_(*ctx.saved_tensors, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)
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

    def test_a_write_in_the_backward_of_map_is_named(self, device):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def model(x, total):
            return map_op(lambda row, total: watched(row, total), x, total)

        x = torch.ones(2, 2, device=device, requires_grad=True)
        with self.assertRaisesRegex(RuntimeError, "calls hop_effects_test.tally_"):
            model(x, torch.zeros(1, device=device)).sum().backward()


instantiate_device_type_tests(TestEffectsInBodies, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
