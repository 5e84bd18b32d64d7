# Owner(s): ["module: aotdispatch"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


def write_then_read(a, b):
    a.add_(1)
    return b * 2


class TestStorageBases(TestCase):
    def check(self, run, **options):
        compiled = torch.compile(write_then_read, fullgraph=True, **options)
        self.assertEqual(run(compiled), run(write_then_read))

    def test_pin_dynamic_views_of_an_inference_tensor(self, device):
        @torch.inference_mode()
        def run(fn):
            flats = [torch.arange(4.0 * n, device=device) for n in (3, 4)]
            return [fn(t[2:-3], t[3:-2]) for t in flats], flats

        self.check(run, backend="aot_eager", dynamic=True)

    def test_storage_of_another_size(self, device):
        def run(fn):
            flats = [torch.arange(float(n), device=device) for n in (8, 12)]
            return [fn(t[1:4].detach(), t[2:5].detach()) for t in flats], flats

        self.check(run)

    def test_view_and_detached_view(self, device):
        def run(fn):
            flat = torch.arange(8.0, device=device)
            return fn(flat[1:4], flat[2:5].detach()), flat

        self.check(run, backend="aot_eager")

    def test_base_that_starts_inside_its_storage(self, device):
        def run(fn):
            flat = torch.arange(12.0, device=device)
            base = flat[2:6].detach()
            return fn(base, base[1:]), flat

        self.check(run, backend="aot_eager")


instantiate_device_type_tests(TestStorageBases, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
