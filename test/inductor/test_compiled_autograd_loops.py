# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._higher_order_ops import map as map_op, scan, while_loop
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def with_cond(x):
    return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))


def with_while_loop(x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t.sin()), (start, x))[1]


def with_scan(x):
    def step(carry, row):
        return (carry + row).sin(), carry * row

    return scan(step, torch.ones_like(x[0]), x)[1]


def with_map(x):
    return map_op(lambda row: row.sin(), x)


def with_cond_in_map(x):
    return map_op(with_cond, x)


MODELS = {
    "while_loop": with_while_loop,
    "scan": with_scan,
    "map": with_map,
    "cond_in_map": with_cond_in_map,
}


class TestLoopsInBackward(TestCase):
    def check(self, device, model, backend, fullgraph):
        torch._dynamo.reset()
        compiler = torch.compile(backend=backend, fullgraph=fullgraph)
        for sign in (1, -1):
            x = (sign * torch.rand(3, 2, device=device)).requires_grad_()
            (expected,) = torch.autograd.grad(model(x).sum(), x)
            loss = torch.compile(model, backend=backend, fullgraph=True)(x).sum()
            with compiled_autograd._enable(compiler, dynamic=fullgraph):
                loss.backward()
            self.assertEqual(x.grad, expected)
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)
        self.assertEqual(dict(counters["graph_break"]), {})

    def test_aot_eager_while_loop(self, device):
        self.check(device, with_while_loop, "aot_eager", fullgraph=False)

    @parametrize("model", ["scan", "map", "cond_in_map"])
    def test_pin_aot_eager(self, device, model):
        self.check(device, MODELS[model], "aot_eager", fullgraph=False)

    @parametrize("model", MODELS)
    def test_pin_fullgraph(self, device, model):
        self.check(device, MODELS[model], "aot_eager", fullgraph=True)

    @parametrize("model", ["while_loop", "scan", "map"])
    def test_inductor(self, device, model):
        self.check(device, MODELS[model], "inductor", fullgraph=False)

    def test_pin_untraced_hook_sees_the_users_config(self, device):
        seen = []

        @torch.compiler.disable
        def hook(grad):
            seen.append(torch._dynamo.config.capture_scalar_outputs)

        x = torch.rand(3, 2, device=device, requires_grad=True)
        x.register_hook(hook)
        loss = torch.compile(with_map, backend="aot_eager", fullgraph=True)(x).sum()
        with compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        self.assertEqual(x.grad, x.cos())
        self.assertEqual(seen, [False])
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)


instantiate_device_type_tests(TestLoopsInBackward, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
