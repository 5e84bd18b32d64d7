# Owner(s): ["module: custom-operators"]


import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("optional_lists::total", mutates_args=())
def total(x: torch.Tensor, terms: list[torch.Tensor | None]) -> torch.Tensor:
    return x + sum(2 * t for t in terms if t is not None)


def setup_context(ctx, inputs, output):
    ctx.present = [t is not None for t in inputs[1]]


def backward(ctx, grad):
    if not any(ctx.needs_input_grad[1]):
        return grad, None
    return grad, [2 * grad if present else None for present in ctx.present]


total.register_fake(lambda x, terms: torch.empty_like(x))
total.register_autograd(backward, setup_context=setup_context)


class TestOptionalLists(TestCase):
    @parametrize("compiled", [False, True])
    @parametrize("requires_grad", ["x", "term", "both"])
    def test_gradients(self, device, requires_grad, compiled):
        def fn(x, term):
            return (total(x, [None, term]) + x + term).sum()

        x = torch.ones(2, device=device, requires_grad=requires_grad != "term")
        term = torch.ones(2, device=device, requires_grad=requires_grad != "x")
        if compiled:
            fn = torch.compile(fn, backend="aot_eager", fullgraph=True)
        fn(x, term).backward()
        for leaf, slope in ((x, 2), (term, 3)):
            expected = torch.full_like(leaf, slope) if leaf.requires_grad else None
            self.assertEqual(leaf.grad, expected)


instantiate_device_type_tests(TestOptionalLists, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
