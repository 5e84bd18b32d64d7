# Owner(s): ["module: inductor"]

import operator

import torch
from torch._dynamo.utils import set_locals_to_steal
from torch._inductor import config
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestCudagraphOverride(TestCase):
    @config.patch({"triton.cudagraphs": True})
    def test_graph_that_takes_a_list(self, device):
        graph = torch.fx.Graph()
        first = graph.call_function(operator.getitem, (graph.placeholder("inputs"), 0))
        graph.output(graph.call_function(torch.sin, (first,)))
        gm = torch.fx.GraphModule({}, graph)
        set_locals_to_steal(gm, ["inputs"])

        x = torch.randn(3, device=device)
        with (
            self.assertLogs("torch._inductor", "INFO") as logs,
            torch._dynamo.override_cudagraphs(fwd=False),
        ):
            self.assertEqual(torch.compile(gm)([x]), x.sin())
        self.assertIn("due to override_cudagraphs", "".join(logs.output))


instantiate_device_type_tests(
    TestCudagraphOverride, globals(), only_for=("cpu", "cuda")
)


if __name__ == "__main__":
    run_tests()
