# Owner(s): ["module: compiled autograd"]

from unittest import mock

from compiled_autograd_segment_utils import training
from compiled_autograd_utils import CompiledAutogradTestCase

import torch
from torch import fx
from torch._inductor.test_case import run_tests
from torch._logging._internal import trace_log
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestLazyCode(CompiledAutogradTestCase):
    def test_no_code_is_generated_for_a_graph_that_is_cut(self, device):
        trace_log.removeHandler(self.handler)  # which has the graph printed

        def largest(depth):
            torch._dynamo.reset()
            with mock.patch.object(
                fx.Graph, "python_code", autospec=True, side_effect=fx.Graph.python_code
            ) as spy:
                job = training(device, depth)
                self.assertSameAsEager(job, "eager", regional=True, dynamic=True)
            return max(len(call.args[0].nodes) for call in spy.call_args_list)

        self.assertEqual(largest(12), largest(4))

    def test_pin_compiler_gets_a_plain_graph_module(self, device):
        graphs = []
        context = torch.compiler.compiled_autograd(lambda gm: graphs.append(gm) or gm)
        training(device, 1)(context)
        (gm,) = graphs
        self.assertEqual(type(gm).__bases__, (fx.GraphModule,))
        self.assertEqual(type(gm).__name__, "CompiledAutograd0")


instantiate_device_type_tests(TestLazyCode, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
