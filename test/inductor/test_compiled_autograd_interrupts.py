# Owner(s): ["module: compiled autograd"]

import contextlib
import signal
from unittest import mock

from compiled_autograd_utils import CompiledAutogradTestCase, leaf

import torch
from torch._dynamo.backward.engine import fallback
from torch._dynamo.compiled_autograd import AutogradCompilerInstance
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


def send():
    signal.raise_signal(signal.SIGTERM)


def sending(owner, name):
    """Sends the signal at each call of that function."""
    fn = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: send() or fn(*args))


@instantiate_parametrized_tests
class TestInterrupts(CompiledAutogradTestCase):
    def setUp(self):
        super().setUp()
        previous = signal.signal(signal.SIGTERM, preempt)
        self.addCleanup(signal.signal, signal.SIGTERM, previous)

    def check(self, backend, patch):
        """The exception arrives, and the next backward is compiled."""
        context = torch.compiler.compiled_autograd(torch.compile(backend=backend))
        x = leaf("cpu", 1, 2)
        with patch, context, self.assertRaises(Preempted):
            x.sin().sum().backward()
        self.assertIs(signal.getsignal(signal.SIGTERM), preempt)
        self.assertIsNone(x.grad)
        with context:
            x.sin().sum().backward()
        self.assertEqual(x.grad, x.cos())
        self.assertEqual(counters["compiled_autograd"]["fallbacks"], 0)
        self.assertGreater(counters["stats"]["unique_graphs"], 0)

    def test_before_the_lookup(self):
        self.check("eager", sending(fallback, "check_modes"))

    @parametrize("method", ["wrap_fake", "dce"])
    def test_in_the_capture(self, method):
        self.check("eager", sending(AutogradCompilerInstance, method))

    @parametrize("is_suppressed", [False, True])
    def test_in_the_backend(self, is_suppressed):
        calls = []

        def backend(gm, example_inputs):
            calls.append(gm)
            with contextlib.suppress(Exception if is_suppressed else ()):
                if len(calls) == 1:
                    send()
            return gm

        self.check(backend, contextlib.nullcontext())

    def test_pin_handler_that_replaces_itself(self):
        def backend(gm, example_inputs):
            send()
            return gm

        signal.signal(signal.SIGTERM, lambda n, _: signal.signal(n, signal.SIG_IGN))
        with torch.compiler.compiled_autograd(torch.compile(backend=backend)):
            leaf("cpu", 1, 2).sin().sum().backward()
        self.assertIs(signal.getsignal(signal.SIGTERM), signal.SIG_IGN)


if __name__ == "__main__":
    run_tests()
