# Owner(s): ["module: custom-operators"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestEnumDefaults(TestCase):
    def test_enums_reach_setup_context_as_themselves(self, device):
        seen = []

        def setup_context(ctx, inputs, keyword_only_inputs, output):
            seen.extend([*inputs[1:], *keyword_only_inputs.values()])

        library = torch.library.Library("enum_test", "FRAGMENT")
        self.addCleanup(library._destroy)
        library.define(
            "op(Tensor x, int n=6, ScalarType a=bfloat16, ScalarType? b=long, "
            "Layout c=strided, *, MemoryFormat d=contiguous_format) -> Tensor"
        )
        library.impl("op", lambda x: x.clone(), "CompositeExplicitAutograd")
        torch.library.register_autograd(
            "enum_test::op",
            lambda ctx, grad: grad,
            setup_context=setup_context,
            lib=library,
        )
        torch.ops.enum_test.op(torch.ones(1, device=device, requires_grad=True))
        self.assertListEqual(
            seen,
            [6, torch.bfloat16, torch.long, torch.strided, torch.contiguous_format],
        )


instantiate_device_type_tests(TestEnumDefaults, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
