# Owner(s): ["module: aotdispatch"]

import itertools

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._functorch._aot_autograd.input_output_analysis import (
    compute_overlapping_inputs,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def ranges(length):
    return itertools.starmap(slice, itertools.combinations(range(length + 1), 2))


class TestOverlappingInputs(TestCase):
    @parametrize("dynamic", [False, True])
    def test_write_is_seen_through_another_block(self, device, dynamic):
        def fn(first, second):
            first.add_(1)
            return second * 2

        def use(fn):
            matrix = torch.zeros(3, 4, device=device)
            return fn(matrix[:2, :2], matrix[1:, :2]), matrix

        compiled = torch.compile(
            fn, backend="aot_eager", fullgraph=True, dynamic=dynamic
        )
        self.assertEqual(use(compiled), use(fn))

    def test_every_pair_of_blocks_that_overlap(self, device):
        matrix = torch.arange(12, device=device).view(3, 4)
        blocks = [matrix[index] for index in itertools.product(ranges(3), ranges(4))]
        for a, b in itertools.product(blocks, repeat=2):
            if set(a.flatten().tolist()) & set(b.flatten().tolist()):
                self.assertEqual(
                    compute_overlapping_inputs(None, [a, b], [0, 1]), {0, 1}
                )

    def test_pin_disjoint_blocks_stay_apart(self, device):
        matrix = torch.zeros(4, 4, device=device)
        for blocks in matrix.chunk(2, dim=0), matrix.chunk(2, dim=1):
            self.assertEqual(compute_overlapping_inputs(None, blocks, [0, 1]), set())


instantiate_device_type_tests(
    TestOverlappingInputs, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
