# Owner(s): ["module: inductor"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


WRITES = {
    "diagonal": lambda t, rows: t.diagonal().fill_(5),
    "put": lambda t, rows: t.index_put_((rows,), t.new_ones(2, 3)),
    "accumulate": lambda t, rows: t.index_put_((rows,), t.new_ones(2, 3), True),
}


class TestDtypeViewStores(TestCase):
    @parametrize("write", WRITES)
    def test_write_to_a_view_of_an_intermediate(self, device, write):
        def fn(x, rows):
            product = x @ x
            WRITES[write](product.view(torch.int32), rows)
            return product.view(torch.int32) + 0

        args = torch.ones(3, 3, device=device), torch.tensor([0, 2], device=device)
        self.assertEqual(
            torch.compile(fn, fullgraph=True)(*args), fn(*args), atol=0, rtol=0
        )


instantiate_device_type_tests(TestDtypeViewStores, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
