# Owner(s): ["module: compiled autograd"]

import asyncio
import contextvars
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import compiled_autograd as ca, config
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class Compiler:
    def __init__(self):
        self.compiles = self.runs = 0

    def __call__(self, gm):
        self.compiles += 1

        def run(*args):
            self.runs += 1
            return gm(*args)

        return run


def state():
    return config.compiled_autograd, ca.compiled_autograd_enabled


class TestContextManager(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()
        self.compiler = Compiler()

    def context(self):
        return torch.compiler.compiled_autograd(self.compiler)

    @torch.compiler.disable
    def step(self, device, size=3):
        """Runs a backward, and returns whether self.compiler ran it."""
        before = self.compiler.runs
        x = torch.linspace(0, 1, size, device=device, requires_grad=True)
        x.sin().sum().backward()
        torch.testing.assert_close(x.grad, x.detach().cos())  # works on any thread
        return self.compiler.runs > before

    def test_default_is_inductor_with_static_shapes(self, device):
        for size, captures in ((3, 1), (3, 1), (4, 2), (5, 2)):
            with torch.compiler.compiled_autograd():
                self.step(device, size)
            self.assertEqual(counters["compiled_autograd"]["captures"], captures)
        self.assertGreater(counters["inductor"]["fxgraph_cache_miss"], 0)

    def test_dynamic(self, device):
        with torch.compiler.compiled_autograd(self.compiler, dynamic=True):
            self.assertTrue(self.step(device, 3) and self.step(device, 4))
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)

    @parametrize("how", ["enabled", "config", "disable"])
    def test_config_flags_and_engine_agree(self, device, how):
        with self.context():
            self.assertEqual((*state(), self.step(device)), (True, True, True))
            with {
                "enabled": torch.compiler.compiled_autograd(enabled=False),
                "config": config.patch(compiled_autograd=False),
                "disable": ca._disable(),
            }[how]:
                self.assertEqual((*state(), self.step(device)), (False, False, False))
            self.assertEqual((*state(), self.step(device)), (True, True, True))
        self.assertEqual((*state(), self.step(device)), (False, False, False))

    def test_exception_restores_everything(self, device):
        def broken(gm):
            raise ValueError("from the compiler")

        with self.assertRaisesRegex(ValueError, "from the compiler"):
            with torch.compiler.compiled_autograd(broken):
                self.step(device)
        self.assertEqual(state(), (False, False))
        self.assertTrue(self.context()(self.step)(device))

    def test_one_object_can_be_entered_again(self, device):
        context = self.context()
        with context:
            with context:
                self.assertTrue(self.step(device))
            self.assertTrue(self.step(device))
        self.assertFalse(self.step(device))

    def test_decorated_generator(self, device):
        @self.context()
        def steps():
            while True:
                yield self.step(device)

        generator = steps()
        self.assertEqual([next(generator), self.step(device)], [True, False])

    def test_belongs_to_the_task(self, device):
        @self.context()
        async def inside():
            await asyncio.sleep(0)
            return self.step(device)

        async def bystander():
            return self.step(device)

        async def both():
            return await asyncio.gather(inside(), bystander())

        self.assertEqual(asyncio.run(both()), [True, False])

    def test_worker_gets_it_only_with_the_context(self, device):
        with self.context(), ThreadPoolExecutor(1) as pool:
            # On free-threaded Python, a new thread starts with a copy of the context.
            inherits = bool(getattr(sys.flags, "thread_inherit_context", False))
            self.assertEqual(pool.submit(self.step, device).result(), inherits)
            run = contextvars.copy_context().run
            self.assertTrue(pool.submit(run, self.step, device).result())

    def test_function_compiled_inside_does_not_keep_it(self, device):
        with self.context():
            fn = torch.compile(lambda: self.step(device), backend="eager")
            self.assertTrue(fn())
        fn()
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)
        self.assertEqual(
            (self.compiler.runs, counters["stats"]["unique_graphs"]), (1, 0)
        )

    def test_entered_inside_a_compiled_function(self, device):
        @torch.compile(backend="eager")
        def train(x):
            loss = x.sin().sum()
            with self.context():
                loss.backward()

        for _ in range(2):
            x = torch.ones(2, device=device, requires_grad=True)
            train(x)
            self.assertEqual(x.grad, x.detach().cos())
        self.assertEqual((self.compiler.runs, state()), (2, (False, False)))

    def test_bad_arguments(self, device):
        with self.assertRaisesRegex(TypeError, "must be callable, got 'inductor'"):
            torch.compiler.compiled_autograd("inductor")
        with self.assertRaisesRegex(TypeError, "dynamic must be a bool or None"):
            torch.compiler.compiled_autograd(dynamic="auto")

    def test_decorator_without_parentheses(self, device):
        @torch.compiler.compiled_autograd
        def train(x):
            pass

        with self.assertRaisesRegex(
            TypeError, r"@torch.compiler.compiled_autograd\(\)"
        ):
            train(torch.ones(1, device=device))


instantiate_device_type_tests(TestContextManager, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
