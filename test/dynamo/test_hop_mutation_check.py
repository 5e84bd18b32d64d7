# Owner(s): ["module: higher order operators"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._higher_order_ops.utils import check_input_alias_and_mutation_return_outputs
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


CALLS = {
    "list": ("(Tensor(a!)[] t) -> ()", lambda op, x, y: op([x + 1, y])),
    "none": ("(Tensor(a!)? s, Tensor(b!) t) -> ()", lambda op, x, y: op(None, y)),
    "keyword_only": ("(Tensor s, *, Tensor(a!) t) -> ()", lambda op, x, y: op(x, t=y)),
}


class TestMutationCheck(TestCase):
    @parametrize("call", CALLS)
    def test_finds_the_mutated_input(self, device, call):
        schema, body = CALLS[call]
        with torch.library._scoped_library("mutation_test", "DEF") as library:
            library.define(f"op{schema}")
            library.impl(
                "op", lambda *args, **kwargs: None, "CompositeExplicitAutograd"
            )
            op = torch.ops.mutation_test.op.default
            inputs = [torch.ones(2, device=device) for _ in range(2)]
            gm = make_fx(lambda x, y: [body(op, x, y), x * y][1:], tracing_mode="fake")(
                *inputs
            )
            mutated = check_input_alias_and_mutation_return_outputs(gm)[3]
        self.assertEqual(mutated, [1])


instantiate_device_type_tests(TestMutationCheck, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
