# Owner(s): ["module: compiled autograd"]

import contextlib
import functools
import itertools
import math
import random
import types

import numpy as np
from compiled_autograd_utils import CompiledAutogradTestCase, leaf, OpRecorder

import torch
from torch._dynamo import compiled_autograd, config
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def fails(grad):
    return torch.linalg.cholesky(-torch.diag(grad.abs() + 1)) @ grad


def catches(grad):
    try:
        return fails(grad)
    except RuntimeError:
        return grad * 2


def suppresses(grad):
    with contextlib.suppress(RuntimeError), torch.no_grad():
        return fails(grad)


def shuffles(grad):
    order = list(range(4))
    random.shuffle(order)
    return grad[order]


def imports(grad):
    from random import choice

    return grad * max(map(choice, [(1, 2, 3)]))


def rounds_in_numpy(grad):
    return torch.tensor((grad.cpu().numpy() * 99).astype("int8") / 3).to(grad)


def caches():
    noise = functools.cache(lambda device: torch.randn(4, device=device))
    return lambda grad: grad * noise(grad.device)


class CachesAMethod:
    @functools.cache  # noqa: B019
    def noise(self, device):
        return torch.randn(4, device=device)

    def __call__(self, grad):
        return grad * self.noise(grad.device)


def seeds(grad):
    state = torch.get_rng_state()
    torch.manual_seed(3)
    noise = torch.rand(4)
    torch.set_rng_state(state)
    return grad * noise.to(grad)


def with_state(use, make):
    return lambda: functools.partial(use, make())


# Each makes a hook.
UNFAITHFUL = {
    "sample": lambda: lambda grad: grad[random.sample(range(4), 4)],
    "shuffle": lambda: shuffles,
    "import": lambda: imports,
    "own_random": with_state(
        lambda r, g: g * r.choice([1, 2, 3]), lambda: random.Random(0)
    ),
    "numpy_random": lambda: (
        lambda grad: grad * torch.tensor(np.random.rand(4)).to(grad)
    ),
    "numpy_method": lambda: rounds_in_numpy,
    "counter": with_state(lambda count, grad: grad * next(count), itertools.count),
    "generator": with_state(
        lambda generator, grad: grad * torch.rand(4, generator=generator).to(grad),
        torch.Generator,
    ),
    "cache": caches,
    "cached_method": CachesAMethod,
    "except": lambda: catches,
    "suppress": lambda: suppresses,
}


class Scale:
    def __init__(self):
        self.settings = types.SimpleNamespace(factors={"grad": [2.0, 3]})

    def __call__(self, grad):
        with torch.no_grad():
            terms = [grad * factor for factor in self.settings.factors["grad"]]
        assert grad.dim() == 1
        return sum(term.tanh() for term in terms) / math.sqrt(len(terms))


def training(device, make_hook):
    def job(context):
        random.seed(0)
        np.random.seed(0)
        hook, grads = make_hook(), []
        for _ in range(3):
            x = leaf(device, 1, 2, 3, 4)
            y = x.sin()
            y.register_hook(hook)
            with context:
                y.exp().sum().backward()
            grads.append(x.grad)
        return grads, random.random(), np.random.rand(), torch.rand(1)

    return job


class TestFaithful(CompiledAutogradTestCase):
    def record(self, job, compiler="default"):
        recorder = OpRecorder()
        with config.patch(
            compiled_autograd_kwargs_override={"backend": recorder.backend}
        ):
            backend = None if compiler == "default" else recorder.backend
            self.assertSameAsEager(job, backend, fullgraph=compiler == "fullgraph")
        return recorder

    @parametrize("name", UNFAITHFUL)
    def test_is_a_step_even_with_fullgraph(self, device, name):
        recorder = self.record(training(device, UNFAITHFUL[name]), "fullgraph")
        self.assertEqual((recorder.graphs, recorder.runs), (2, 6))

    @parametrize("name", ["sample", "numpy_random", "cache", "except"])
    def test_default_compiler(self, device, name):
        recorder = self.record(training(device, UNFAITHFUL[name]))
        self.assertEqual((recorder.graphs, recorder.runs), (2, 6))

    @parametrize("name", ["sample", "cache", "except"])
    def test_enable(self, device, name):
        job = training(device, UNFAITHFUL[name])
        torch.manual_seed(0)
        expected = job(contextlib.nullcontext())
        torch.manual_seed(0)
        recorder = OpRecorder()
        with compiled_autograd._enable(torch.compile(backend=recorder.backend)):
            self.assertEqual(job(contextlib.nullcontext()), expected)
        self.assertEqual(recorder.runs, 6)

    def test_object_on_the_ctx(self, device):
        class Shuffles(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, sample):
                ctx.sample = sample
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                return grad[ctx.sample(range(4), 4)], None

        def job(context):
            x, draws = leaf(device, 1, 2, 3, 4), random.Random(0)
            for _ in range(3):
                with context:
                    Shuffles.apply(x.sin(), draws.sample).exp().sum().backward()
            return x.grad, draws.random()

        self.assertEqual(self.record(job).runs, 6)

    def test_after_a_graph_break(self, device):
        def job(context):
            random.seed(0)
            x = leaf(device, 1, 2, 3, 4)
            for _ in range(3):
                y = x.sin()
                z = y.cos()
                y.register_hook(shuffles)
                z.register_hook(torch.compiler.disable(lambda grad: None))
                with context:
                    z.sum().backward()
            return x.grad

        self.assertGreater(self.record(job, "own").runs, 3)

    def test_hook_in_a_compiled_forward(self, device):
        def job(context):
            @torch.compile(backend="aot_eager", fullgraph=True)
            def forward(x):
                y = x.sin()
                y.register_hook(shuffles)
                return y.exp().sum()

            def eager_forward(x):
                return forward.__wrapped__(x)

            random.seed(0)
            x = leaf(device, 1, 2, 3, 4)
            for _ in range(3):
                with context:
                    is_on = compiled_autograd.compiled_autograd_enabled
                    (forward if is_on else eager_forward)(x).backward()
            return x.grad

        self.assertEqual(self.record(job).runs, 6)

    def test_pin_seed_in_a_hook(self, device):
        self.assertGreater(self.record(training(device, lambda: seeds)).runs, 0)

    @parametrize("compiler", ["default", "fullgraph"])
    def test_pin_plain_function_of_tensors_is_traced(self, device, compiler):
        recorder = self.record(training(device, Scale), compiler)
        self.assertEqual((recorder.graphs, recorder.runs), (1, 3))
        self.assertEqual(recorder.ops["aten.tanh.default"], 2)

    @parametrize("compiler", ["default", "own"])
    def test_side_effect_does_not_recompile(self, device, compiler):
        def job(context):
            norms = []
            for _ in range(4):
                training(device, lambda: lambda grad: norms.append(grad.norm()))(
                    context
                )
            return norms

        self.assertEqual(self.record(job, compiler).graphs, 2)

    def test_side_effect_happens_before_a_later_error(self, device):
        def job(context):
            x, calls = leaf(device, 1, 2), []
            y = x.sin()
            y.register_hook(lambda grad: calls.append("y"))
            x.register_hook(lambda grad: grad[torch.full((2,), 9, device="cpu")])
            with context, self.assertRaises((IndexError, RuntimeError)):
                y.sum().backward()
            return calls

        self.assertGreater(self.record(job).runs, 0)

    def test_assert(self, device):
        names = {}  # from text, since pytest would rewrite the assert
        exec("def hook(grad): assert (grad > 5).all(), 'too small'", names)
        with self.assertRaisesRegex(AssertionError, "^too small$"):
            compiler = torch.compile(backend="aot_eager", fullgraph=True)
            job = training(device, lambda: names["hook"])
            job(torch.compiler.compiled_autograd(compiler))

    def test_freed_weight_is_restored(self, device):
        def job(context):
            x, weight = leaf(device, 1, 2), leaf(device, 3, 4)
            y, kept = x * weight, weight.detach().clone()
            weight.untyped_storage().resize_(0)

            def restore(grad):
                weight.untyped_storage().resize_(kept.nbytes)
                weight.data.copy_(kept)

            y.register_hook(restore)
            with context:
                y.sin().sum().backward()
            return x.grad, weight.grad

        self.assertEqual(self.record(job).runs, 2)

    def test_gradient_moves_to_another_buffer(self, device):
        def job(context):
            a, b = leaf(device, 1, 2), leaf(device, 3, 4)
            old, new = torch.ones(4, device=device), torch.zeros(12, device=device)
            a.grad, b.grad = old[:2], old[2:]

            def move(_):
                b.grad.data = new[10:].copy_(b.grad)

            a.register_post_accumulate_grad_hook(move)
            with context:
                (b.sin() * a.cos()).sum().backward()
            return a.grad, b.grad, old, new, b.grad.storage_offset()

        self.assertEqual(self.record(job, "fullgraph").runs, 2)

    def test_write_through_data_keeps_the_version(self, device):
        def job(context):
            x, weight = leaf(device, 1, 2), leaf(device, 3, 4)
            y = x * weight
            x.register_hook(lambda grad: (weight.data.mul_(2), None)[1])
            for _ in range(2):
                with context:
                    y.sum().backward(retain_graph=True)
            return x.grad, weight, weight._version

        self.assertGreater(self.record(job).runs, 0)

    @parametrize("compiler", [None, "inductor"])
    def test_draws_as_eager(self, device, compiler):
        class Noisy(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())

            @staticmethod
            def backward(ctx, grad):
                torch.rand_like(grad)  # which only advances the generator
                return torch.dropout(grad, 0.5, True)

        def job(context):
            x = leaf(device, *range(8))
            x.register_hook(lambda grad: grad + torch.randn_like(grad))
            with context:
                Noisy.apply(x).square().sum().backward()
            return x.grad, torch.rand(2, device=device)

        self.assertSameAsEager(job, compiler)
        self.assertEqual(counters["stats"]["unique_graphs"], 1)
        self.assertFalse(torch._inductor.config.fallback_random)


instantiate_device_type_tests(TestFaithful, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
