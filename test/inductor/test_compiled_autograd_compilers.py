# Owner(s): ["module: compiled autograd"]

import torch
from torch._dynamo import compiled_autograd, config
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestCompilerOfEachContext(TestCase):
    def step(self, device):
        x = torch.linspace(0, 1, 3, device=device, requires_grad=True)
        x.sin().sum().backward()
        self.assertEqual(x.grad, x.cos())

    def test_default_follows_the_override(self, device):
        used = []

        def backend(name):
            return lambda gm, _: lambda *args: used.append(name) or gm(*args)

        for name in ("first", "second"):
            override = {"backend": backend(name)}
            with config.patch(compiled_autograd_kwargs_override=override):
                with torch.compiler.compiled_autograd():
                    self.step(device)
        self.assertEqual(used, ["first", "second"])
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)

    def test_each_compiler_compiles_once_and_runs_its_own(self, device):
        compiled, ran = [], []

        def compiler(name):
            def compiler_fn(gm):
                compiled.append(name)
                return lambda *args: ran.append(name) or gm(*args)

            return compiler_fn

        names = ["inner", "private", "outer"]
        inner, private, outer = map(compiler, names)
        for _ in range(3):
            with torch.compiler.compiled_autograd(outer):
                with torch.compiler.compiled_autograd(inner):
                    self.step(device)
                with compiled_autograd._enable(private):
                    self.step(device)
                self.step(device)
        self.assertEqual((compiled, ran), (names, names * 3))


instantiate_device_type_tests(
    TestCompilerOfEachContext, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
