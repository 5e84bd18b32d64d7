# Owner(s): ["module: custom-operators"]

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestDefaults(TestCase):
    def define(self, schema, kernel, backward):
        library = torch.library.Library("defaults_test", "FRAGMENT")
        self.addCleanup(library._destroy)
        library.define(f"op{schema}")
        library.impl("op", kernel, "CompositeExplicitAutograd")
        torch.library.register_autograd("defaults_test::op", backward, lib=library)
        return torch.ops.defaults_test.op

    @parametrize("compiled", [False, True])
    @parametrize("in_list", [False, True])
    def test_needs_input_grad_covers_omitted_arguments(self, device, compiled, in_list):
        def kernel(x, bias=None):
            return (x[0] if in_list else x) * 2 + (0 if bias is None else bias)

        def backward(ctx, grad):
            return [grad * 2] if in_list else grad * 2, (
                grad if ctx.needs_input_grad[1] else None
            )

        first = "Tensor[] x" if in_list else "Tensor x"
        op = self.define(f"({first}, Tensor? bias=None) -> Tensor", kernel, backward)
        x, bias = (torch.ones(1, device=device, requires_grad=True) for _ in range(2))
        arg = [x] if in_list else x
        backward = torch.Tensor.backward
        if compiled:
            torch._dynamo.reset()
            compiler = torch.compile(backend="aot_eager", fullgraph=True)
            backward = compiled_autograd._enable(compiler)(backward)
        backward(op(arg) + op(arg, bias))
        self.assertEqual((x.grad.item(), bias.grad.item()), (4, 1))


instantiate_device_type_tests(TestDefaults, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
