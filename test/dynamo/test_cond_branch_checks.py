# Owner(s): ["module: higher order operators"]

"""PYTEST_DONT_REWRITE, since Dynamo knows an assert statement by its bytecode."""

from reexport_utils import module_of, reloaded

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._export.pass_base import _ExportPassBaseDeprecatedDoNotUse
from torch._higher_order_ops.switch import switch
from torch.export import Dim, export, unflatten
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    statically_known_true,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


def python_cond(pred, true_fn, false_fn, operands):
    return (true_fn if pred else false_fn)(*operands)


def checking(condition, compute=torch.neg):
    def branch(t):
        torch._check(condition())
        return compute(t)

    return branch


def asserting(t, n):
    assert n <= 2
    return t + n


# Each program takes the cond to use, a vector of four, a flag and a count.


def bound(cond, x, flag, count):
    n = count.item()
    y = cond(flag, checking(lambda: n <= 2), lambda t: t + min(n, 2) + n, (x,))
    return y * torch.sym_max(n, 2)


def opposite_bounds(cond, x, flag, count):
    n = count.item()
    few, many = checking(lambda: n <= 2), checking(lambda: n > 2, lambda t: t * n)
    return cond(flag, few, many, (x,))


def equality(cond, x, flag, count):
    n = count.item()
    three = checking(lambda: n == 3, lambda t: t[:3] + t.new_ones(n))
    # The first cond's result has a static size, or len() would raise.
    y = cond(flag, three, lambda t: t[:3] * n, (x,))
    return y * len(y) + n


def divisibility(cond, x, flag, count):
    n = count.item()
    torch._check(n >= 0)
    even = checking(lambda: n % 2 == 0, lambda t: t + n // 2)
    return cond(flag, even, lambda t: t + n % 2, (x,)) + n // 2 * 2


def size_of_operand(cond, x, flag, count):
    rows = x[torch.arange(4, device=x.device) < count]

    def none(t):
        torch._check(t.shape[0] == 0)
        return t.sum() + t.numel()

    y = cond(flag, none, lambda t: t.mean() * t.numel(), (rows,))
    return torch.nan_to_num(y) + rows.numel()


def chunks(cond, x, flag, count):
    rows = x[torch.arange(4, device=x.device) < count]

    def none(t):
        torch._check(t.shape[0] == 0)
        return t * 0

    n = rows.shape[0]
    return torch.cat([cond(n > i, torch.sin, none, (rows[i : i + 2],)) for i in (0, 2)])


def check_of_an_op(cond, x, flag, count):
    n = count.item()
    return cond(flag, lambda t: t + t.new_ones(n).sum(), lambda t: t * n, (x,))


def same_op_after(cond, x, flag, count):
    n = count.item()
    torch._check(n >= 0)
    few = checking(lambda: n <= 4, lambda t: t[:n].sum())
    return cond(flag, few, lambda t: t[:n].mean().nan_to_num(), (x,)) + x[:n].sum()


def python_assert(cond, x, flag, count):
    n = count.item()
    return cond(flag, lambda t: asserting(t, n), lambda t: t * n, (x,))


def with_a_value_of_its_own(cond, x, flag, count):
    n = count.item()

    def within(t):
        m = (t > 1).nonzero().shape[0]
        torch._check(m <= n)
        return t + m

    return cond(flag, within, lambda t: t * n, (x,)) + torch.sym_max(n, 0)


def read_in_each_branch(cond, x, flag, count):
    three = checking(lambda: count.item() == 3)
    return cond(flag, three, lambda t: t * count.item(), (x,)) + count.item()


def rows_found_in_each_branch(cond, x, flag, count):
    mask = x < count
    two = checking(lambda: mask.nonzero().shape[0] == 2)
    y = cond(flag, two, lambda t: t * mask.nonzero().shape[0], (x,))
    return y + mask.nonzero().shape[0]


def nested(cond, x, flag, count):
    n = count.item()

    def outer(t):
        torch._check(n >= 0)
        y = cond(n <= 3, checking(lambda: n != 2), checking(lambda: n >= 4), (t,))
        return y * torch.sym_min(n, 5)

    return cond(flag, outer, lambda t: t + torch.sym_max(n, 0), (x,))


def unused_result(cond, x, flag, count):
    n = count.item()
    cond(flag, checking(lambda: n <= 2), torch.sin, (x,))
    return x + n


def dead_branch(cond, x, flag, count):
    n = count.item()
    torch._check(n >= 0)
    return cond(flag, checking(lambda: n < 0), lambda t: t * n, (x,))


def switched(cond, x, flag, count):
    n = count.item()
    branches = [checking(lambda: n != 2), checking(lambda: n == 2, lambda t: t * n)]
    if cond is python_cond:
        return branches[int(flag)](x) + n
    return switch(flag.long(), branches, (x,)) + n


PROGRAMS = {
    program.__name__: program
    for program in (
        bound,
        opposite_bounds,
        equality,
        divisibility,
        size_of_operand,
        chunks,
        check_of_an_op,
        same_op_after,
        python_assert,
        with_a_value_of_its_own,
        read_in_each_branch,
        rows_found_in_each_branch,
        nested,
        unused_result,
        dead_branch,
        switched,
    )
}


def model_of(program):
    return module_of(lambda self, x, flag, count: program(torch.cond, x, flag, count))


def inputs(device, flag=True, count=2):
    # torch.compile knows the value of a scalar tensor, but not that of a vector of one.
    x = torch.arange(4.0, device=device)
    return x, torch.tensor(flag, device=device), torch.tensor([count], device=device)


class TestBranchChecks(TestCase):
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_pin_unused_result_in_a_graph_with_a_backward(self, device, backend):
        compiled = torch.compile(unused_result, backend=backend, fullgraph=True)
        x, flag, count = inputs(device)
        compiled(torch.cond, x.requires_grad_(), flag, count).sum().backward()
        self.assertEqual(x.grad, torch.ones_like(x))
        with self.assertRaisesRegex(RuntimeError, "<= 2"):
            compiled(torch.cond, x, flag, count + 5)

    def assertActsAs(self, function, program, device):
        errors = RuntimeError, AssertionError
        for flag in (True, False):
            for count in (-1, 0, 2, 3, 7):
                args = inputs(device, flag, count)
                try:
                    expected = program(python_cond, *args)
                except errors:
                    with self.assertRaises(errors, msg=f"{flag=}, {count=}"):
                        function(*args)
                else:
                    self.assertEqual(function(*args), expected, f"{flag=}, {count=}")

    @parametrize("name", PROGRAMS)
    @parametrize("strict", [False, True])
    def test_export(self, device, name, strict):
        program, args = PROGRAMS[name], inputs(device)
        first = export(model_of(program), args, strict=strict)
        self.assertActsAs(first.module(), program, device)
        self.assertActsAs(first.run_decompositions().module(), program, device)
        again = export(first.module(), args, strict=strict)
        self.assertActsAs(again.module(), program, device)

    @parametrize("name", ["bound", "equality", "nested", "size_of_operand"])
    def test_loaded(self, device, name):
        program, args = PROGRAMS[name], inputs(device)
        loaded = reloaded(export(model_of(program), args))
        self.assertActsAs(loaded.module(), program, device)
        self.assertActsAs(unflatten(loaded), program, device)
        self.assertActsAs(loaded.run_decompositions().module(), program, device)

    @parametrize("name", PROGRAMS)
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_compile(self, device, name, backend):
        program = PROGRAMS[name]
        compiled = torch.compile(model_of(program), backend=backend, fullgraph=True)
        self.assertActsAs(compiled, program, device)

    @parametrize("name", ["bound", "opposite_bounds", "python_assert", "nested"])
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_compile_with_a_known_value(self, device, name, backend):
        def function(x, flag, count):
            return compiled(x, flag, count.reshape(()))

        program = PROGRAMS[name]
        compiled = torch.compile(model_of(program), backend=backend, fullgraph=True)
        self.assertActsAs(function, program, device)

    @parametrize("name", ["bound", "equality", "check_of_an_op", "nested", "switched"])
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_gradient(self, device, name, backend):
        def gradient(function):
            def run(*args):
                x = args[-3].requires_grad_()
                return torch.autograd.grad(function(*args).sum(), x)

            return run

        program = PROGRAMS[name]
        compiled = torch.compile(model_of(program), backend=backend, fullgraph=True)
        self.assertActsAs(gradient(compiled), gradient(program), device)

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_branch_that_mutates(self, device, backend):
        def program(cond, x, flag, count):
            n, x = count.item(), x.clone()
            few = checking(lambda: n <= 2, lambda t: t.add_(n) * 2)
            return cond(flag, few, lambda t: t * n, (x,)) + x

        compiled = torch.compile(model_of(program), backend=backend, fullgraph=True)
        with torch.no_grad():
            self.assertActsAs(compiled, program, device)

    @parametrize("how", ["strict", "non-strict", "aot_eager", "inductor"])
    @parametrize("example", [3, 6])
    def test_size_of_an_input(self, device, how, example):
        def forward(self, x, flag):
            n = x.shape[0]
            few = checking(lambda: n <= 4)
            return torch.cond(flag, few, lambda t: t * n, (x,))

        model = module_of(forward)
        yes, no = torch.tensor(True, device=device), torch.tensor(False, device=device)
        args = torch.ones(example, device=device), no
        if "strict" in how:
            shapes, strict = ({0: Dim("n")}, None), how == "strict"
            first = export(model, args, dynamic_shapes=shapes, strict=strict)
            function = reloaded(first).run_decompositions().module()
        else:
            function = torch.compile(model, backend=how, fullgraph=True, dynamic=True)
        function(*args)
        short, long = torch.ones(2, device=device), torch.ones(9, device=device)
        self.assertEqual(function(short, yes), -short)
        self.assertEqual(function(long, no), long * 9)
        with self.assertRaises(RuntimeError):
            function(long, yes)

    @parametrize("how", ["eager", "export", "inductor"])
    def test_check_that_is_always_false(self, device, how):
        def program(cond, x, flag, count):
            return cond(flag, checking(lambda: len(x) == 0), torch.sin, (x,))

        function = model_of(program)
        if how == "export":
            function = export(function, inputs(device)).run_decompositions().module()
        elif how == "inductor":
            function = torch.compile(function, fullgraph=True)
        self.assertActsAs(function, program, device)

    def test_pin_a_caught_check(self, device):
        def caught(t):
            try:
                torch._check(len(t) == 0)
            except RuntimeError:
                return t + 1
            return t - 1

        x, flag, _ = inputs(device)
        self.assertEqual(torch.cond(flag, caught, torch.sin, (x,)), x + 1)

    @parametrize("strict", [False, True])
    def test_only_the_branch_knows(self, device, strict):
        def program(cond, x, flag, count):
            n = count.item()

            def known(t):
                facts = n == 3, n <= 5, n + 1 == 4
                return (
                    t
                    + sum(statically_known_true(fact) for fact in facts)
                    + sum(guard_or_false(fact) for fact in facts)
                )

            return known(cond(flag, checking(lambda: n == 3, known), known, (x,)))

        module = export(model_of(program), inputs(device), strict=strict).module()
        x = inputs(device)[0]
        self.assertEqual(module(*inputs(device, True, 3)), x + 6)
        self.assertEqual(module(*inputs(device, False, 7)), x)

    @parametrize("strict", [False, True])
    def test_layout_of_an_operand(self, device, strict):
        def program(cond, x, flag, count):
            columns = x.expand(count.item(), 4).clone().t()

            def one(t):
                torch._check(t.shape[1] == 1)
                return t.reshape(-1).sum() * t.is_contiguous()

            y = cond(flag, one, torch.sum, (columns,))
            return columns.reshape(-1) + y

        first = export(model_of(program), inputs(device), strict=strict)
        self.assertActsAs(first.run_decompositions().module(), program, device)

    def test_export_pass(self, device):
        first = export(model_of(bound), inputs(device)).run_decompositions()
        second = first._transform_do_not_use(_ExportPassBaseDeprecatedDoNotUse())
        self.assertActsAs(second.run_decompositions().module(), bound, device)

    @parametrize("strict", [False, True])
    def test_graph_does_not_grow(self, device, strict):
        module, sizes = model_of(check_of_an_op), []
        for _ in range(3):
            module = export(module, inputs(device), strict=strict).module()
            graphs = [m.graph for m in module.modules() if hasattr(m, "graph")]
            sizes.append(sum(len(graph.nodes) for graph in graphs))
        self.assertEqual(sizes[1], sizes[2])
        self.assertActsAs(module, check_of_an_op, device)


instantiate_device_type_tests(TestBranchChecks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
