# Owner(s): ["module: compiled autograd"]

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._inductor.test_case import run_tests, TestCase
from torch._library.effects import EffectType
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


LOG = []


@torch.library.custom_op("effects_test::log", mutates_args=())
def log(x: Tensor) -> None:
    LOG.append(x.tolist())


@torch.library.custom_op("effects_test::log_and_copy", mutates_args=())
def log_and_copy(x: Tensor) -> Tensor:
    LOG.append(x.tolist())
    return x.clone()


@torch.library.custom_op("effects_test::log_and_split", mutates_args=())
def log_and_split(x: Tensor) -> tuple[Tensor, Tensor]:
    LOG.append(x.tolist())
    return x * 2, x * 3


log.register_fake(lambda x: None)
log_and_copy.register_fake(torch.empty_like)
log_and_split.register_fake(lambda x: (x * 2, x * 3))
for op in (log, log_and_copy, log_and_split):
    op.register_effect(EffectType.ORDERED)


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 5

    @staticmethod
    def backward(ctx, grad):
        log(grad)
        log_and_copy(grad + 1)  # whose result is not used
        return log_and_split(log_and_copy(grad * 5))[1]


class Inverted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.linalg.inv(grad)


every_backend = parametrize("backend", ["aot_eager", "inductor"])


class TestEffectsInBackward(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    @every_backend
    def test_once_and_in_order(self, device, backend):
        def run(compiler, backward):
            LOG.clear()
            x = torch.ones(2, device=device, requires_grad=True)
            forward = compiler(lambda t: Logged.apply(t))
            backward(forward(forward(x * 1)).sum())
            return x.grad, LOG.copy()

        compiler = torch.compile(backend=backend, fullgraph=True)
        compiled = compiled_autograd._enable(compiler)(Tensor.backward)
        self.assertEqual(run(compiler, compiled), run(lambda fn: fn, Tensor.backward))

    @every_backend
    def test_checked_op_raises(self, device, backend):
        compiler = torch.compile(backend=backend, fullgraph=True)
        x = torch.ones(2, 2, device=device, requires_grad=True)
        loss = compiler(lambda t: Inverted.apply(t))(x).sum()
        with compiled_autograd._enable(compiler):
            with self.assertRaisesRegex(torch.linalg.LinAlgError, "singular"):
                loss.backward()


instantiate_device_type_tests(
    TestEffectsInBackward, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
