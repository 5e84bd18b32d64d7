# Owner(s): ["module: aotdispatch"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def update(weight, view):
    before = view * 2
    weight.sub_(0.5)
    return before + view


class TestMutatedStridedParameter(TestCase):
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_update_beside_a_view(self, device, backend):
        compiled = torch.compile(update, backend=backend, fullgraph=True)
        results = []
        for fn in update, compiled:
            values = torch.arange(12.0, device=device).view(3, 4)
            weight = values.t().clone().requires_grad_()
            view = weight.t()
            with torch.no_grad():
                results.append([fn(weight, view), fn(weight, view), weight])
        self.assertEqual(*results)


instantiate_device_type_tests(
    TestMutatedStridedParameter, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
