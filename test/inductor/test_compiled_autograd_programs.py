# Owner(s): ["module: compiled autograd"]

"""Generated training programs of several steps, each compared with eager autograd."""

import functools
import os
import random
from collections import Counter, defaultdict

from compiled_autograd_utils import (
    CompiledAutogradTestCase,
    HandWrittenCheckpoint,
    NoGradient,
    nonreentrant,
    reentrant,
)

import torch
from torch._dynamo import config
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


# For a long run, raise the number, and vary the seed and the backend.
PROGRAMS = int(os.getenv("BACKWARD_PROGRAMS", "60"))
SEED = int(os.getenv("BACKWARD_SEED", "0"))
BACKEND = os.getenv("BACKWARD_BACKEND", "aot_eager")

WIDTH = 3


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


def offloaded(fn, x):
    with torch.autograd.graph.save_on_cpu():
        return fn(x)


OPS = [
    lambda x, w: (x @ w).tanh(),
    lambda x, w: x.sin() * w[0] + x,
    lambda x, w: (x * w.sum(0)).softmax(1),
    lambda x, w: torch.cat(x.split([1, 2], 1)[::-1], 1),
    lambda x, w: x.clone().mul_(0.5).add_(w[1]),
    lambda x, w: x + NoGradient.apply(x @ w),
    lambda x, w: Scale.apply(x, w[2]).cos(),
]
COMPILED = {op: torch.compile(op, backend="aot_eager", dynamic=False) for op in OPS[:3]}
# Only the first two restore the generator, so the others get no dropout.
WRAPPERS = [nonreentrant, reentrant, offloaded, HandWrittenCheckpoint.apply]


class Program:
    """A random model with tied weights and hooks, and a few steps of training it."""

    def __init__(self, seed, device, compiles_forward=False, has_penalty=False):
        self.seed, self.device, self.compiles_forward = seed, device, compiles_forward
        # Whether the loss has a derivative in it, which rules out saved tensor hooks.
        self.has_penalty = has_penalty
        self.regional = (None, True, False)[seed % 3]

    def __call__(self, context):
        self.rng = rng = random.Random(self.seed)
        # What each hook has seen. The order of independent hooks is not compared.
        self.seen = defaultdict(list)
        self.retained, self.has_nested_backward = [], False
        self.weights = [self.tensor(WIDTH) for _ in range(3)]
        # The gradients that start in this buffer, and the rows that hooks update.
        self.flat = self.tensor(5 * WIDTH).detach().zero_().view(5, WIDTH, WIDTH)
        for weight, grad in zip(self.weights[: rng.randint(0, 3)], self.flat):
            weight.grad = grad
        self.draws, self.calls = random.Random(self.seed), Counter()
        for weight in rng.sample(self.weights, rng.randint(0, 2)):
            note = self.recorder()
            weight.register_post_accumulate_grad_hook(lambda w, note=note: note(w.grad))
        model = self.sequence(depth=0, may_draw=True)

        results = []
        for _ in range(rng.randint(2, 3)):
            x = self.tensor(rng.choice([2, 2, 4, 5]))
            loss, leaves = model(x).square().sum(), [x, *self.weights]
            ways = ["backward", "backward", "twice", "inputs", "grad"]
            way = rng.choice(ways[:3] if self.has_nested_backward else ways)
            with context:
                if self.has_penalty:
                    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
                    loss = loss + slope.square().sum()
                if way == "grad":
                    results += torch.autograd.grad(loss, leaves, allow_unused=True)
                elif way == "inputs":
                    loss.backward(inputs=leaves[:2])
                else:
                    if way == "twice":
                        loss.backward(retain_graph=True)
                    loss.backward()
            grads = [t.grad for t in leaves + self.retained]
            results += [g if g is None else g.detach().clone() for g in grads]
            self.retained.clear()
            for weight in rng.sample(self.weights, rng.randint(0, 3)):
                weight.grad = None
        state = dict(self.seen), dict(self.calls), self.flat, self.draws.random()
        return results, state, torch.rand(2, device=self.device)

    def tensor(self, rows):
        options = {"device": self.device, "dtype": torch.float64}
        return torch.randn(rows, WIDTH, **options, requires_grad=True)

    def recorder(self):
        seen = self.seen[len(self.seen)]
        return lambda grad: seen.append(None if grad is None else grad.clone())

    def hook(self):
        """A hook for an activation. They run in a chain, so their order is fixed."""
        key, row = len(self.seen), self.flat[3:].view(-1, WIDTH)[self.rng.randrange(6)]

        def counts(grad):
            self.calls[key] += 1
            return grad / self.calls[key]

        def updates_a_row(grad):
            row.mul_(0.5).add_(grad.detach().mean(0))
            return grad + self.flat[3:].sum((0, 1))

        hooks = [
            self.recorder(),
            lambda grad: grad * 0.5,
            counts,
            updates_a_row,
            lambda grad: grad + torch.randn_like(grad),
            lambda grad: grad[:, self.draws.sample(range(WIDTH), WIDTH)],
        ]
        if not self.compiles_forward:  # which changes when a gradient is ready
            hooks.append(lambda grad: grad + self.flat[:3].sum().tanh())
        hook = self.rng.choice(hooks)
        return lambda grad: None if grad is None else hook(grad)

    def sequence(self, depth, may_draw):
        layers = [self.layer(depth, may_draw) for _ in range(self.rng.randint(1, 3))]
        if depth == 0:
            layers *= self.rng.choice([1, 1, 3])
        return lambda x: functools.reduce(lambda t, layer: layer(t), layers, x)

    def layer(self, depth, may_draw):
        rng, choice = self.rng, self.rng.random()
        if choice < 0.4 and depth < 2 and not self.has_penalty:
            wrap = rng.choice(WRAPPERS)
            self.has_nested_backward |= wrap in WRAPPERS[1::2]
            inner = self.sequence(depth + 1, may_draw and wrap in WRAPPERS[:2])
            return lambda x: wrap(inner, x)
        op, weight = rng.choice(OPS), rng.choice(self.weights)
        if self.compiles_forward and op in COMPILED and rng.random() < 0.5:
            op = COMPILED[op]
        drops = may_draw and rng.random() < 0.2
        watch = rng.choice(["", "", "hook", "hook", "retain"])
        hook = self.hook()

        def layer(x):
            y = torch.dropout(op(x, weight), 0.3, drops)
            if not y.requires_grad:
                return y
            if watch == "hook":
                y.register_hook(hook)
            elif watch == "retain" and depth == 0:
                y.retain_grad()
                self.retained.append(y)
            return y

        return layer


WAYS = ["no_compiler", "own_compiler", "default_compiler", "compiled_forward"]
WAYS += [f"{way}_and_penalty" for way in WAYS[2:]]


class TestPrograms(CompiledAutogradTestCase):
    @parametrize("way", WAYS)
    @torch.compiler.config.patch(double_backward=True)
    @config.patch(compiled_autograd_kwargs_override={"backend": BACKEND})
    def test_equals_eager(self, device, way):
        """Most faults are in the capture and the cut, which need no compiler to show."""
        first = SEED + PROGRAMS * WAYS.index(way)
        count = PROGRAMS if way == "no_compiler" else max(PROGRAMS // 30, 1)
        for seed in range(first, first + count):
            torch._dynamo.reset()
            counters.clear()
            program = Program(seed, device, "forward" in way, "penalty" in way)
            compiler = {
                "no_compiler": lambda gm: gm,
                "own_compiler": torch.compile(backend=BACKEND),
            }.get(way)
            results = []
            for enabled in (False, True):
                torch.manual_seed(seed)
                options = {"enabled": enabled, "regional": program.regional}
                results.append(
                    program(torch.compiler.compiled_autograd(compiler, **options))
                )
            with self.subTest(seed=seed):
                self.assertEqual(results[1], results[0])
                self.assertGreater(counters["compiled_autograd"]["captures"], 0)
                self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)


instantiate_device_type_tests(TestPrograms, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
