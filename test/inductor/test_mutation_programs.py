# Owner(s): ["module: pt2"]
"""
Generates functions of views, copies and writes, and calls each several times on inputs
that share memory in different ways. Everything that eager shows must be the same when
compiled: results, inputs, gradients, and which of those tensors alias each other.

MUTATION_PROGRAMS and MUTATION_SEED choose how many programs run, and the first one.
"""

import contextlib
import dataclasses
import os
import random

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("mutation_programs::bump_", mutates_args=["t"])
def bump_(t: torch.Tensor) -> None:
    t.add_(1)


@torch.library.custom_op("mutation_programs::blend_", mutates_args=["t"])
def blend_(t: torch.Tensor, other: torch.Tensor) -> None:
    t.mul_(0.5)
    t.add_(other.clone())


@torch.library.custom_op("mutation_programs::swap_", mutates_args=["a", "b"])
def swap_(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    old = a.clone(memory_format=torch.contiguous_format)
    a.copy_(b.clone())
    b.copy_(old)
    return old


swap_.register_fake(lambda a, b: a.new_empty(a.shape))


# Every value is a square matrix. Only x and y require grad.
VALUES = [
    "{a}.clone()",
    "{a}.t()",
    "{a}[:, :]",
    "{a}.detach()",
    "{a}.contiguous()",
    "{a} * 1",
    "{a} + 0",
    "-{a}",
    "{a} + {b}",
    "{a}.sin()",
    "{a} @ {b} / 4",
    "{a}.flip(0)",
    "torch.cat([{a}[:1], {b}[1:]])",
    "torch.diagonal_scatter({a}, {b}[0])",
    "torch.select_scatter({a}, {b}[0], 1, 1)",
    "torch.slice_scatter({a}, {b}[:1], 0, 1, 2)",
    "{a}.index_put((rows,), {b}[:2])",
    "swap_({a}, {b})",
]
WRITES = [
    "bump_({a})",
    "bump_({a}[1:])",
    "bump_({a}[:, 1])",
    "bump_({a}.diagonal())",
    "blend_({a}, {b})",
    "blend_({a}[0], {b}[:, 1])",
    "{a}.neg_()",
    "{a}.add_({b}.t().clone())",
    "{a}.copy_({b}.clone())",
    "{a}[1:].copy_({b}[:-1].clone())",
    "{a}[1:, 1:].sin_()",
    "{a}[:, 0].zero_()",
    "{a}.diagonal().fill_(2)",
    "{a}.index_put_((rows,), {b}[:2].clone())",
    "{a}.index_add_(1, rows, {b}[:, :2].clone())",
    "torch._foreach_mul_([{a}], 0.5)",
    "{a}.view(torch.int32).diagonal().bitwise_and_(2**31 - 1)",
    "{a}.view(torch.int32).index_put_((rows,), {b}[:2].clone().view(torch.int32))",
]
STEPS = [
    "y * {a}",
    "y * {a}.clone()",
    "y / ({a}.abs() + 1)",
    "(y @ {a}.cos()).tanh()",
    "y + {a}[0].clone() * y.sin()",
    "checkpoint(torch.mul, y.sin(), {a}.clone(), use_reentrant=False)",
]

# Each gives p and q, from a tensor of shape (4, n, 2 * n) and the number of the call.
LAYOUTS = {
    "apart": lambda t, n, i: (t[0, :, :n].clone(), t[1, :, :n].clone()),
    "transposed": lambda t, n, i: (t[0, :, :n].clone().t(), t[1, :, :n].clone()),
    "offset": lambda t, n, i: (t.view(8, n, n)[i + 1], t[3, :, :n].clone()),
    "disjoint": lambda t, n, i: (t.view(8, n, n)[3 - i], t.view(8, n, n)[5]),
    "columns": lambda t, n, i: (t[i, :, n:], t[i, :, :n]),
    "equal": lambda t, n, i: (t.view(8, n, n)[i], t.view(8, n, n)[i]),
    "mirrored": lambda t, n, i: (t.view(8, n, n)[1], t.view(8, n, n)[1].t()),
    "overlapping": lambda t, n, i: (t[0, :, :n], t[0, :, 1 + i % 2 :][:, :n]),
    "identical": lambda t, n, i: (t.view(8, n, n)[i],) * 2,
}
MODES = ["no_grad", "inference_mode", "train", "train", "budget", "checkpoint"]


@dataclasses.dataclass
class Program:
    code: str
    mode: str
    calls: list[tuple[str, int]]  # the layout and size of each

    @staticmethod
    def generate(seed):
        rng = random.Random(seed)
        state, lines = ["p", "q"], ["y = x"]
        names = {"a": "p"}
        for _ in range(rng.randint(3, 8)):
            # Most faults take several ops on one tensor.
            a = rng.choice([names["a"], rng.choice(state)])
            names = {"a": a, "b": rng.choice(state)}
            kind = rng.random()
            if kind < 0.35:
                state.append(f"v{len(state)}")
                lines.append(f"{state[-1]} = {rng.choice(VALUES).format(**names)}")
            elif kind < 0.78:
                lines.append(rng.choice(WRITES).format(**names))
            else:
                lines.append(f"y = {rng.choice(STEPS).format(**names)}")
        results = (rng.choice(state) + rng.choice(["", "", "[1:]"]) for _ in range(2))
        lines.append(f"return y * 2, {', '.join(results)}")
        sizes = rng.choice([(3, 3, 3), (3, 3, 3), (3, 4, 5)])
        layouts = rng.choices(rng.sample(list(LAYOUTS), rng.randint(1, 3)), k=3)
        calls = list(zip(layouts, sizes))
        code = "\n    ".join(["def f(x, p, q, rows):", *lines])
        return Program(code, rng.choice(MODES), calls)

    def function(self):
        scope = dict(globals())
        exec(self.code, scope)
        return scope["f"]

    def observe(self, f, device):
        """Makes all the calls, and then one backward through them."""
        torch.manual_seed(0)
        context = {
            "no_grad": torch.no_grad,
            "inference_mode": torch.inference_mode,
            "budget": lambda: functorch_config.patch(activation_memory_budget=0.0),
        }.get(self.mode, contextlib.nullcontext)
        seen, leaves, outputs = [], [], []
        with context():
            for i, (layout, n) in enumerate(self.calls):
                x = torch.randn(n, n, device=device, requires_grad=True)
                memory = torch.randn(4, n, 2 * n, device=device)
                p, q = LAYOUTS[layout](memory, n, i)
                rows = torch.tensor([0, 2], device=device)
                if self.mode == "checkpoint":
                    y, *results = checkpoint(
                        lambda x, p, q, rows: f(x, p.clone(), q.clone(), rows),
                        *(x, p, q, rows),
                        use_reentrant=False,
                    )
                else:
                    y, *results = f(x, p, q, rows)
                tensors = [p, q, *results]
                storages = [t.untyped_storage().data_ptr() for t in tensors]
                seen.append((y, tensors, memory, list(map(storages.index, storages))))
                leaves.append(x)
                outputs.append(y.sum())
            if outputs[0].requires_grad:
                seen.append(torch.autograd.grad(outputs, leaves))
        return seen

    def eager(self, f, device):
        if self.mode == "checkpoint":
            # A checkpoint hides autograd's error for a saved tensor that was written.
            dataclasses.replace(self, mode="train").observe(f, device)
        return self.observe(f, device)

    def __str__(self):
        return f"{self.mode} {self.calls}\n{self.code}"


class TestMutationPrograms(TestCase):
    def check(self, program, backend, device):
        """Returns False for a program that eager rejects."""
        f = program.function()
        try:
            expected = program.eager(f, device)
        except RuntimeError:
            return False
        torch._dynamo.reset()
        counters.clear()
        compiled = torch.compile(f, backend=backend, fullgraph=True)
        actual = program.observe(compiled, device)
        self.assertEqual(actual, expected, rtol=1e-4, atol=1e-4)
        self.assertGreater(counters["stats"]["unique_graphs"], 0)
        return True

    @parametrize("backend, count", [("aot_eager", 30), ("inductor", 5)])
    def test_programs(self, device, backend, count):
        first = int(os.environ.get("MUTATION_SEED", 0))
        count = int(os.environ.get("MUTATION_PROGRAMS", count))
        checked = 0
        for seed in range(first, first + count):
            program = Program.generate(seed)
            try:
                checked += self.check(program, backend, device)
            except Exception as e:
                e.add_note(f"Seed {seed}: {program}")
                raise
        self.assertGreater(checked, count // 2)


instantiate_device_type_tests(TestMutationPrograms, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
