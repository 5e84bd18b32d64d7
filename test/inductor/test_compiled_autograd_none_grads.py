# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Gate(torch.autograd.Function):
    """Gives no gradient to an input that requires one."""

    @staticmethod
    def forward(ctx, x, mask):
        return x + mask

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, materialize=True):
        if not materialize:
            ctx.set_materialize_grads(False)
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        return None if grad is None else grad + 1, None


@torch.library.custom_op("none_grads_test::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shift.register_fake(torch.empty_like)
shift.register_autograd(lambda ctx, grad: grad + 1)

RECEIVERS = {
    "custom_op": shift,
    "function": lambda t: Shift.apply(t, True),
    "compiled": torch.compile(lambda t: t.sin(), backend="aot_eager", dynamic=True),
}


def with_a_prehook(x, y):
    y.grad_fn.register_prehook(lambda grads: None)
    return Gate.apply(x, y)


ROUTES = {
    "direct": Gate.apply,
    "through_a_builtin": lambda x, y: Gate.apply(x, -y),
    "summed": lambda x, y: Gate.apply(Gate.apply(x, y), y),
    "through_a_hook": with_a_prehook,
}


class TestNoneGradients(TestCase):
    def check(self, device, receiver, route, sizes=(3,)):
        def run(size, backward):
            x, y = (torch.ones(size, device=device, requires_grad=True) for _ in "xy")
            backward(route(x, receiver(y)).sum())
            return x.grad, y.grad

        torch._dynamo.reset()
        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        compiled = compiled_autograd._enable(compiler)(torch.Tensor.backward)
        for size in sizes:
            self.assertEqual(run(size, compiled), run(size, torch.Tensor.backward))
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)

    @parametrize("receiver", RECEIVERS)
    @parametrize("route", ROUTES)
    def test_receives_zeros(self, device, receiver, route):
        self.check(device, RECEIVERS[receiver], ROUTES[route])

    def test_dynamic_sizes(self, device):
        self.check(device, shift, Gate.apply, sizes=(3, 4, 5))

    def test_pin_opting_out(self, device):
        self.check(device, lambda t: Shift.apply(t, False), Gate.apply)


instantiate_device_type_tests(TestNoneGradients, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
