# Owner(s): ["module: aotdispatch"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._functorch import config as functorch_config
from torch._higher_order_ops.effects import _register_effectful_op, EffectType
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


SEEDED = (torch.Tag.nondeterministic_seeded,)
calls = []


@torch.library.custom_op("run_once::noise", mutates_args=(), tags=SEEDED)
def noise(t: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(t)


@torch.library.custom_op("run_once::noise_", mutates_args=["t"], tags=SEEDED)
def noise_(t: torch.Tensor) -> None:
    t.uniform_()


@torch.library.custom_op("run_once::logged", mutates_args=())
def logged(t: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return t * 2


noise.register_fake(torch.empty_like)
logged.register_fake(torch.empty_like)
logged.register_autograd(lambda ctx, grad: grad * 2)
_register_effectful_op(torch.ops.run_once.logged.default, EffectType.ORDERED)


def scale_by_filled_noise(x):
    noise_(factor := torch.empty_like(x.detach()))
    return x * factor


# Each multiplies by random numbers, so at ones its result is its gradient.
RANDOM = {
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.5),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach() / 2),
    "custom": lambda x: x * noise(x.detach()),
    "mutating": scale_by_filled_noise,
}


class TestOpsThatRunOnce(TestCase):
    def assertDrawsOnce(self, fn, device):
        x = torch.ones(32, 8, device=device, requires_grad=True)
        identity = torch.eye(8, device=device, requires_grad=True)
        compiled = torch.compile(
            lambda x: fn(x @ identity) @ identity, backend="aot_eager", fullgraph=True
        )
        result = compiled(x)
        result.sum().backward()
        self.assertEqual(x.grad, result)

    @parametrize("name", RANDOM)
    @parametrize("budget", [0.0, 0.1])
    def test_random_op_under_a_budget(self, device, name, budget):
        with functorch_config.patch(activation_memory_budget=budget):
            self.assertDrawsOnce(RANDOM[name], device)

    def test_mutating_random_op_in_a_checkpoint(self, device):
        self.assertDrawsOnce(
            lambda x: checkpoint(scale_by_filled_noise, x, use_reentrant=False), device
        )

    @parametrize("budget", [0.0, 0.1])
    def test_effect_under_a_budget(self, device, budget):
        def fn(x):
            return (logged(x @ x) @ x).sin().sum()

        x = torch.randn(8, 8, device=device, requires_grad=True)
        expected = torch.autograd.grad(fn(x), x)
        calls.clear()
        with functorch_config.patch(activation_memory_budget=budget):
            loss = torch.compile(fn, backend="aot_eager", fullgraph=True)(x)
        self.assertEqual(torch.autograd.grad(loss, x), expected)
        self.assertEqual(len(calls), 1)

    @functorch_config.patch(activation_memory_budget=0.0)
    def test_the_rest_is_still_recomputed(self, device):
        def fn(x):
            return torch.nn.functional.dropout((x @ x).sin() @ x, 0.5).cos()

        saved = []
        x = torch.randn(8, 8, device=device, requires_grad=True)
        compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
            compiled(x)
        # The input, and one or both results of the random op
        self.assertIn(len(saved), (2, 3))


instantiate_device_type_tests(TestOpsThatRunOnce, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
