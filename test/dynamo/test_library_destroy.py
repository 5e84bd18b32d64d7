# Owner(s): ["module: custom-operators"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx.operator_schemas import get_signature_for_torch_op
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


@instantiate_parametrized_tests
class TestLibraryDestroy(TestCase):
    @parametrize("name", ["op", "op.overload"])
    def test_op_that_is_defined_again_has_its_new_signature(self, name):
        alive = []
        for argument in "first", "second":
            with torch.library._scoped_library("destroy_test", "FRAGMENT") as library:
                alive.append(library)
                library.define(f"{name}(Tensor {argument}) -> ()")
                op = torch._library.utils.lookup_op(f"destroy_test::{name}")
                (signature,) = get_signature_for_torch_op(op)
                self.assertEqual(list(signature.parameters), [argument])


if __name__ == "__main__":
    run_tests()
