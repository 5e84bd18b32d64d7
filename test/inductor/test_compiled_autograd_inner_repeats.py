# Owner(s): ["module: compiled autograd"]

from compiled_autograd_segment_utils import SegmentsTestCase

import torch
from torch import nn
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


INDEXINGS = {
    "first": lambda z, t: z[t],
    "second": lambda z, t: z.transpose(0, 1)[:, t],
    "negative": lambda z, t: z[-1 - t],
    "slice": lambda z, t: z[t : t + 1].squeeze(0),
}


class TestInnerRepeats(SegmentsTestCase):
    def assertDepthIsFree(self, job_of, small, large):
        first, second = (self.record(job_of(n), regional=True) for n in (small, large))
        self.assertLessEqual(second.ops.total(), 1.5 * first.ops.total())
        self.assertGreater(second.runs, first.runs)

    @parametrize(
        "backend, lengths",
        [("aot_eager", (5, 6, 7)), ("inductor", (5, 6))],
        lambda backend, _: backend,
    )
    def test_blocks_of_one_compiled_forward(self, device, backend, lengths):
        def job_of(depth):
            def job(context):
                blocks = [(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(depth)]
                model = nn.Sequential(*sum(blocks, ())).to(device)
                forward = torch.compile(lambda x: model(x), backend=backend)
                for length in lengths:
                    loss = forward(torch.randn(length, 4, device=device)).sin().sum()
                    with context:
                        loss.backward()
                return [p.grad for p in model.parameters()]

            return job

        self.precision = 1e-3
        self.assertDepthIsFree(job_of, 5, 10)

    @parametrize("is_compiled", [False, True])
    @parametrize("name", INDEXINGS)
    def test_time_steps_that_index_one_tensor(self, device, name, is_compiled):
        def job_of(length):
            def job(context):
                z = torch.randn(length, 2, 4, device=device, requires_grad=True)
                weight = torch.randn(4, 4, device=device, requires_grad=True)

                def forward(z):
                    state = z.new_ones(2, 4)
                    for t in range(length):
                        state = (state @ weight + INDEXINGS[name](z, t)).tanh()
                    return state.sum()

                fn = (
                    torch.compile(forward, backend="aot_eager")
                    if is_compiled
                    else forward
                )
                loss = fn(z * 2)
                with context:
                    loss.backward()
                return z.grad, weight.grad

            return job

        self.assertDepthIsFree(job_of, 10, 30)


instantiate_device_type_tests(TestInnerRepeats, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
