# Owner(s): ["module: compiled autograd"]

import operator
import unittest
from unittest import mock

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf

import torch
from torch._dynamo.backward.engine import devices
from torch._dynamo.backward.engine.fallback import NotCompiled
from torch._dynamo.backward.policy import Policy
from torch._dynamo.external_utils import call_hook
from torch._inductor.test_case import run_tests
from torch._subclasses import FakeTensorMode


def needed(target, indices, screens=True):
    graph = torch.fx.Graph()
    is_hook = target is call_hook
    source = graph.placeholder("hooks" if is_hook else "inputs")
    graph.output(
        graph.call_function(
            target, (graph.call_function(operator.getitem, (source, 0)),)
        )
    )
    with FakeTensorMode():
        inputs = [
            torch.empty(()),
            *(torch.empty(1, device=f"cuda:{i}") for i in indices),
        ]
    policy = Policy(torch.compile, screens=screens)
    return devices.needed_by(torch.fx.GraphModule({}, graph), inputs, policy)


class TestDevices(FallbackTestCase):
    def test_builtin_ops_need_no_device(self):
        self.assertIsNone(needed(torch.ops.aten.sin.default, [0, 1]))

    def test_users_code_on_the_current_device(self):
        self.assertEqual(needed(call_hook, [0]), torch.device("cuda:0"))
        self.assertIsNone(needed(call_hook, []))

    def test_users_code_on_another_device(self):
        with torch.library._scoped_library("_test_devices", "DEF") as library:
            library.define("op(Tensor x) -> Tensor")
            for target in (call_hook, torch.ops._test_devices.op.default):
                for indices in ([1], [0, 1]):
                    with self.assertRaisesRegex(NotCompiled, "tensors on cuda:1, not"):
                        needed(target, indices)

    def test_enable_switches_to_a_single_device(self):
        device = needed(call_hook, [1], screens=False)
        with mock.patch.object(torch.cuda, "device") as guard:
            devices.made_current(device)
        guard.assert_called_once_with(1)

    @unittest.skipIf(torch.cuda.device_count() < 2, "needs two GPUs")
    def test_hook_sees_its_device(self):
        def job(context):
            x, seen = leaf("cuda:1", 1, 2), []
            y = x.sin()
            y.register_hook(lambda grad: seen.append(torch.cuda.current_device()))
            with context:
                y.sum().backward()
            return x.grad, seen

        self.assertFallsBack(job, "tensors on cuda:1")


if __name__ == "__main__":
    run_tests()
