# Owner(s): ["oncall: export"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.export import export
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.randn(3))
        self.scale = torch.randn(3)

    def forward(self, x):
        return (x.relu() + self.kept) * self.scale.to(x.device)


class TestCustomMetadata(TestCase):
    def test_each_node_keeps_its_own(self, device):
        x = torch.randn(4, 3, device=device)
        ep = export(Model().to(device), (x,))
        for node in ep.graph.nodes:
            node.meta["custom"] = {"origin": str(node.target)}
        for strict in (True, False):
            again = export(ep.module(), (x,), strict=strict)
            relu = torch.ops.aten.relu.default
            (node,) = again.graph.find_nodes(op="call_function", target=relu)
            self.assertEqual(node.meta["custom"], {"origin": "aten.relu.default"})
        # Dynamo has no node for reading state, so only a non-strict export keeps these.
        custom = {node.name: node.meta.get("custom") for node in again.graph.nodes}
        for name in ("c_scale", "b_kept"):
            self.assertEqual(custom[name], {"origin": name})


instantiate_device_type_tests(TestCustomMetadata, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
