"""Custom ops that are opaque to autograd, each beside the same function in PyTorch."""

import itertools

import torch
from torch._dynamo.test_case import TestCase
from torch.utils._pytree import tree_map_only


NAMESPACES = (f"formula_test{i}" for i in itertools.count())
APIS = ["custom_op", "library"]


def opaque(fn):
    """As in a hand-written kernel, no derivative of either mode passes through."""

    def kernel(*args, **kwargs):
        return fn(*tree_map_only(torch.Tensor, torch.Tensor.detach, args), **kwargs)

    return kernel


def save_tensors(ctx, inputs, output):
    tensors = [t for t in inputs if isinstance(t, torch.Tensor)]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def cube(x):
    return x**3


def cube_derivative(ctx, vector):
    return 3 * vector * ctx.saved_tensors[0] ** 2


class FormulaTestCase(TestCase):
    def setUp(self):
        super().setUp()
        self.library = torch.library.Library(next(NAMESPACES), "FRAGMENT")
        self.addCleanup(self.library._destroy)

    def define(self, schema, kernel, api="custom_op", tags=()):
        name, _, rest = schema.partition("(")
        qualname = f"{self.library.ns}::{name}"
        if api == "library":
            self.library.define(schema, tags=tags)
            self.library.impl(name, kernel, "CompositeExplicitAutograd")
        else:
            arguments = torch._C.parse_schema(schema).arguments
            opdef = torch.library.custom_op(
                qualname,
                kernel,
                mutates_args=[arg.name for arg in arguments if arg.is_write],
                schema=f"({rest}",
                tags=tags,
            )
            if not tags:
                opdef.register_fake(kernel)
        return torch._library.utils.lookup_op(qualname)

    def register_autograd(self, op, backward, setup_context=None, **options):
        torch.library.register_autograd(
            op, backward, setup_context=setup_context, lib=self.library, **options
        )

    def define_cube(self, api="custom_op"):
        op = self.define("cube(Tensor x) -> Tensor", opaque(cube), api)
        self.register_autograd(op, cube_derivative, save_tensors)
        torch.library.register_vmap(
            op, lambda info, dims, x: (op(x), dims[0]), lib=self.library
        )
        return op
