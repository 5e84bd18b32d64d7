# Owner(s): ["module: compiled autograd"]

"""Generated training programs of several steps, each compared with eager autograd."""

import copy
import functools
import os
import random
from collections import defaultdict

from compiled_autograd_utils import (
    CompiledAutogradTestCase,
    HandWrittenCheckpoint,
    NoGradient,
    nonreentrant,
    reentrant,
)

import torch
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
# Only the first two restore the generator, so the others get no dropout.
WRAPPERS = [nonreentrant, reentrant, offloaded, HandWrittenCheckpoint.apply]


class Program:
    """A random model with tied weights and hooks, and a few steps of training it."""

    def __init__(self, seed, device):
        self.seed, self.device = seed, device
        self.regional = (None, True, False)[seed % 3]

    def __call__(self, context):
        self.rng = rng = random.Random(self.seed)
        # What each hook has seen. The order of independent hooks is not compared.
        self.seen = defaultdict(list)
        self.retained, self.has_nested_backward = [], False
        self.weights = [self.tensor(WIDTH) for _ in range(3)]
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
                if way == "grad":
                    results += torch.autograd.grad(loss, leaves, allow_unused=True)
                elif way == "inputs":
                    loss.backward(inputs=leaves[:2])
                else:
                    if way == "twice":
                        loss.backward(retain_graph=True)
                    loss.backward()
            results += copy.deepcopy([t.grad for t in leaves + self.retained])
            self.retained.clear()
            for weight in rng.sample(self.weights, rng.randint(0, 3)):
                weight.grad = None
        return results, dict(self.seen), torch.rand(2, device=self.device)

    def tensor(self, rows):
        options = {"device": self.device, "dtype": torch.float64}
        return torch.randn(rows, WIDTH, **options, requires_grad=True)

    def recorder(self):
        seen = self.seen[len(self.seen)]
        return lambda grad: seen.append(None if grad is None else grad.clone())

    def sequence(self, depth, may_draw):
        layers = [self.layer(depth, may_draw) for _ in range(self.rng.randint(1, 3))]
        if depth == 0:
            layers *= self.rng.choice([1, 1, 3])
        return lambda x: functools.reduce(lambda t, layer: layer(t), layers, x)

    def layer(self, depth, may_draw):
        rng, choice = self.rng, self.rng.random()
        if choice < 0.4 and depth < 2:
            wrap = rng.choice(WRAPPERS)
            self.has_nested_backward |= wrap in WRAPPERS[1::2]
            inner = self.sequence(depth + 1, may_draw and wrap in WRAPPERS[:2])
            return lambda x: wrap(inner, x)
        op, weight = rng.choice(OPS), rng.choice(self.weights)
        drops = may_draw and rng.random() < 0.2
        watch = rng.choice(["", "", "record", "scale", "retain"])
        note = self.recorder()

        def layer(x):
            y = torch.dropout(op(x, weight), 0.3, drops)
            if not y.requires_grad:
                return y
            if watch == "record":
                y.register_hook(note)
            elif watch == "scale":
                y.register_hook(lambda grad: None if grad is None else grad * 0.5)
            elif watch == "retain" and depth == 0:
                y.retain_grad()
                self.retained.append(y)
            return y

        return layer


class TestPrograms(CompiledAutogradTestCase):
    @parametrize("compiled", [False, True])
    def test_equals_eager(self, device, compiled):
        """Most faults are in the capture and the cut, which need no compiler to show."""
        first = SEED + PROGRAMS * compiled
        for seed in range(first, first + (PROGRAMS // 10 if compiled else PROGRAMS)):
            torch._dynamo.reset()
            counters.clear()
            program = Program(seed, device)
            compiler = torch.compile(backend=BACKEND) if compiled else lambda gm: gm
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
