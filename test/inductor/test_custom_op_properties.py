# Owner(s): ["module: custom-operators"]

"""Generated custom ops in generated programs, each compared with eager PyTorch."""

import contextlib
import itertools
import os
from dataclasses import dataclass, replace

from hypothesis import (
    example,
    given,
    HealthCheck,
    reject,
    seed,
    settings,
    strategies as st,
)

import torch
import torch.utils._pytree as pytree
from torch import func
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._higher_order_ops import map as map_op
from torch._inductor.test_case import run_tests, TestCase
from torch._library.effects import EffectType
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.utils.checkpoint import checkpoint


# For a long run, raise the number, and vary the seed and the backend.
EXAMPLES = int(os.getenv("CUSTOM_OP_EXAMPLES", "10"))
SEED = int(os.getenv("CUSTOM_OP_SEED", "0"))
BACKEND = os.getenv("CUSTOM_OP_BACKEND", "aot_eager")

VIEWS = {
    "whole": lambda t: t,
    "head": lambda t: t[:2],
    "tail": lambda t: t[1:],
    "stepped": lambda t: t[::2],
    "row": lambda t: t[1],
    "column": lambda t: t[:, 1],
    "block": lambda t: t[1:, 1:3],
    "transposed": lambda t: t.t(),
    "flat": lambda t: t.view(-1)[3:9],
    "detached": lambda t: t.detach()[:2],
}

NESTINGS = {
    "plain": lambda fn: fn,
    "checkpoint": lambda fn: lambda *a: checkpoint(fn, *a, use_reentrant=False),
    "reentrant": lambda fn: lambda *a: checkpoint(fn, *a, use_reentrant=True),
    "region": torch.compiler.nested_compile_region,
    "cond": lambda fn: lambda *a: torch.cond(a[0].sum() > 0, fn, lambda x, *_: -x, a),
    "map": lambda fn: lambda x, *a: map_op(fn, torch.stack([x, -x]), *a).sum(0),
}

RETURNS = {
    "()": lambda t: None,
    "Tensor": lambda t: t,
    "(Tensor, Tensor)": lambda t: (t, t * 2),
    "Tensor[]": lambda t: [t, t * 2],
}


@dataclass(frozen=True)
class Parameter:
    type: str
    mutated: bool
    # A source and a view of it for each tensor. None stands for itself.
    values: tuple

    def schema(self, index):
        annotation = f"({chr(ord('a') + index)}!)" * self.mutated
        return f"{self.type.replace('Tensor', f'Tensor{annotation}')} p{index}"

    def argument(self, sources):
        tensors = [v and VIEWS[v[1]](sources[v[0]]) for v in self.values]
        return tensors if self.type.endswith("[]") else tensors[0]


@dataclass(frozen=True)
class Case:
    # The mutating op that the backward calls.
    parameters: tuple
    positional: int = 1
    returns: str = "()"
    # The differentiable op.
    takes_list: bool = False
    passes_bias: bool = False
    passes_scale: bool = False
    outputs: int = 1
    returns_none: bool = False
    logs: bool = False
    # What surrounds it.
    nesting: str = "plain"
    compile_forward: bool = False
    v2: bool = True
    dynamic: bool = False


@st.composite
def cases(draw):
    nesting = draw(st.sampled_from(list(NESTINGS)))
    # Even with eager autograd, the backward of a map may not write to what its body
    # was given, and that of any body cannot bring an effect of its own.
    has_body = nesting in ("cond", "map", "region")
    sources = ["a", "b"] if nesting == "map" else ["a", "b", "buffer"]
    view = st.tuples(st.sampled_from(sources), st.sampled_from(list(VIEWS)))

    def parameter(mutated):
        type = draw(st.sampled_from(["Tensor", "Tensor?", "Tensor[]", "Tensor?[]"]))
        value = st.none() | view if "?" in type else view
        values = st.lists(value, min_size=1, max_size=2 if "[]" in type else 1)
        return Parameter(type, mutated, tuple(draw(values)))

    mutated = draw(st.permutations([True, *draw(st.lists(st.booleans(), max_size=2))]))
    return Case(
        tuple(map(parameter, mutated)),
        draw(st.integers(0, len(mutated))),
        draw(st.sampled_from(list(RETURNS))),
        *(draw(st.booleans()) for _ in range(3)),
        draw(st.integers(1, 2)),
        draw(st.booleans()),
        draw(st.booleans()) and not has_body,
        nesting,
        *(draw(st.booleans()) for _ in range(3)),
    )


NAMESPACES = (f"properties_test{i}" for i in itertools.count())


def define_mutating_op(library, case):
    parameters = [p.schema(i) for i, p in enumerate(case.parameters)]
    parameters.insert(case.positional, "*")
    library.define(
        f"mutate(Tensor like, {', '.join(parameters)}, float k=0.5) -> {case.returns}"
    )

    def kernel(like, *args, k=0.5, **kwargs):
        values = [*args, *(kwargs[name] for name in sorted(kwargs))]
        groups = [[t for t in pytree.tree_leaves(v) if t is not None] for v in values]

        def total():
            return sum((t.mean() for group in groups for t in group), like.new_ones(()))

        # Each write depends on all the writes before it.
        for parameter, group in zip(case.parameters, groups):
            for t in group if parameter.mutated else ():
                t.mul_(k).add_(total() / 4)
        return RETURNS[case.returns](total())

    library.impl("mutate", kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops, library.ns).mutate.default


def define_model(library, case, log):
    mutate = define_mutating_op(library, case)
    library.define("log(Tensor x) -> ()")
    library.impl("log", lambda x: log.append(x.clone()), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::log", lambda x: None, lib=library)
    library._register_effectful_op(f"{library.ns}::log", EffectType.ORDERED)
    log_op = getattr(torch.ops, library.ns).log.default

    def kernel(x, buffer, bias=None, *, scale=2.0):
        y = (sum(x) if case.takes_list else x).sin() * scale
        y = y if bias is None else y + bias
        return y if case.outputs == 1 else (y, y * 3)

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        # Not among the saved tensors, whose version the other call would change.
        ctx.buffer, ctx.scale = inputs[1], keyword_only_inputs["scale"]

    def backward(ctx, grad, *more):
        grad = (grad + sum(more)).contiguous()
        sources = {"a": grad * ctx.scale, "b": grad.cos(), "buffer": ctx.buffer}
        args = [p.argument(sources) for p in case.parameters]
        kwargs = {f"p{i}": arg for i, arg in enumerate(args) if i >= case.positional}
        extra = pytree.tree_leaves(mutate(grad, *args[: case.positional], **kwargs))
        result = sources["a"] + sources["b"] * ctx.buffer
        result = sum((t for t in extra if t is not None), result)
        if case.logs:
            log_op(result)
        bias = result * 2 if ctx.needs_input_grad[2] and not case.returns_none else None
        return [result, -grad] if case.takes_list else result, None, bias

    first = "Tensor[]" if case.takes_list else "Tensor"
    outputs = ", ".join(["Tensor"] * case.outputs)
    library.define(
        f"op({first} x, Tensor buffer, Tensor? bias=None, *, float scale=2.) -> ({outputs})"
    )
    library.impl("op", kernel, "CompositeExplicitAutograd")
    torch.library.register_autograd(
        f"{library.ns}::op", backward, setup_context=setup_context, lib=library
    )
    op = getattr(torch.ops, library.ns).op.default

    def layer(x, bias, buffer):
        args = [x, x * 2] if case.takes_list else x, buffer, *[bias] * case.passes_bias
        y = op(*args, **{"scale": 3.0} if case.passes_scale else {})
        return y if case.outputs == 1 else y[1]

    nested = NESTINGS[case.nesting](layer)

    def model(x, w, first, second):
        # A reentrant checkpoint runs the backward of an unused input, unless compiled.
        hidden = layer(w, x, first)
        return nested(x if case.passes_bias else x + hidden / 8, hidden, second)

    return model


WRITABLE_VIEWS = [name for name in VIEWS if name != "detached"]

TRANSFORMS = {
    "grad": lambda fn: func.grad(lambda x: fn(x).sum()),
    "vjp": lambda fn: lambda x: func.vjp(fn, x)[1](x.cos())[0],
    "jvp": lambda fn: lambda x: func.jvp(fn, (x,), (x.cos(),))[1],
    "vmap": lambda fn: lambda x: func.vmap(fn)(torch.stack([x, x / 2])).mean(0),
}


@dataclass(frozen=True)
class Program:
    # Each is the name of an op, and the view of the hidden state that it is given.
    steps: tuple
    transforms: tuple = ()
    nesting: str = "plain"
    compile_forward: bool = False
    compile_backward: bool = False


@st.composite
def programs(draw):
    names = st.sampled_from(["mul_", "sin_", "products"])
    step = st.tuples(names, st.sampled_from(WRITABLE_VIEWS))
    transforms = draw(st.lists(st.sampled_from(list(TRANSFORMS)), max_size=3))
    nestings = ["plain"] if transforms else ["plain", "checkpoint", "reentrant"]
    return Program(
        tuple(draw(st.lists(step, min_size=1, max_size=3))),
        tuple(transforms),
        draw(st.sampled_from(nestings)),
        draw(st.booleans()),
        draw(st.booleans()),
    )


def products(xs, *, scale=1.0):
    return [xs[0] * xs[1] * scale, xs[1].exp()]


PLAIN_OPS = {"mul_": torch.Tensor.mul_, "sin_": torch.Tensor.sin_, "products": products}


def define_ops_with_formulas(library):
    def define(name, schema, kernel, backward, jvp):
        def setup_context(ctx, inputs, output, keyword_only_inputs=None):
            ctx.save_for_backward(*pytree.tree_leaves(inputs))
            ctx.save_for_forward(*pytree.tree_leaves(inputs))
            ctx.keywords = keyword_only_inputs or {}

        def with_saved(formula):
            return lambda ctx, *v: formula(*ctx.saved_tensors, *v, **ctx.keywords)

        def opaque(*args, **kwargs):
            result = kernel(*pytree.tree_map(torch.Tensor.detach, args), **kwargs)
            return args[0] if is_inplace else result

        def batched(info, dims, *args, **kwargs):
            def first(t, dim):
                return t.unsqueeze(0) if dim is None else t.movedim(dim, 0)

            result = op(*pytree.tree_map(first, list(args), list(dims)), **kwargs)
            return (args[0], dims[0]) if is_inplace else (result, [0, 0])

        is_inplace = name.endswith("_")
        op = torch.library.custom_op(
            f"{library.ns}::{name}",
            opaque,
            mutates_args=["x"] * is_inplace,
            schema=schema,
            tags=[torch.Tag.inplace] * is_inplace,
        )
        if not is_inplace:
            op.register_fake(kernel)
        op.register_autograd(with_saved(backward), setup_context=setup_context)
        op.register_jvp(with_saved(jvp))
        op.register_vmap(batched)
        return op

    return {
        "mul_": define(
            "mul_",
            "(Tensor(a!) x, Tensor y) -> Tensor(a!)",
            torch.Tensor.mul_,
            lambda x, y, grad: (grad * y, grad * x),
            lambda x, y, dx, dy: dx * y + x * dy,
        ),
        "sin_": define(
            "sin_",
            "(Tensor(a!) x) -> Tensor(a!)",
            torch.Tensor.sin_,
            lambda x, grad: grad * x.cos(),
            lambda x, dx: dx * x.cos(),
        ),
        "products": define(
            "products",
            "(Tensor[] xs, *, float scale=1.) -> Tensor[]",
            products,
            lambda a, b, g, scale: [
                g[0] * b * scale,
                g[0] * a * scale + g[1] * b.exp(),
            ],
            lambda a, b, d, scale: [(d[0] * b + a * d[1]) * scale, d[1] * b.exp()],
        ),
    }


def build_program(program, ops):
    def layer(x):
        hidden = x * 2
        for name, view in program.steps:
            target, other = VIEWS[view](hidden), VIEWS[view](x.cos())
            if name == "products":
                hidden = hidden + sum(ops[name]([target, other], scale=0.5)).mean()
            else:
                ops[name](target, *[other] * (name == "mul_"))
        # The products make Inductor allocate, and reuse, buffers after the last write.
        return hidden.sin() @ (hidden.t() @ hidden).cos() / 4

    fn = NESTINGS[program.nesting](layer)
    for name in program.transforms:
        fn = TRANSFORMS[name](fn)
    return fn


def generated(strategy, *examples):
    def decorate(check):
        check = given(strategy)(check)
        for value in examples:
            check = example(value)(check)
        options = settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        return seed(SEED)(options(check))

    return decorate


class TestCustomOpProperties(TestCase):
    def run_model(self, device, model, context, log):
        results = []
        for offset in (4, 8):
            log.clear()
            values = torch.linspace(0.1, 1, 12, device=device).view(3, 4)
            x, w = values.clone().requires_grad_(), values.cos().requires_grad_()
            flats = [torch.linspace(1, 2, 24, device=device) for _ in range(2)]
            y = model(x, w, *(flat[offset : offset + 12].view(3, 4) for flat in flats))
            with context():
                y.sum().backward()
            # Where a higher order op has no gradient to give, it gives zeros.
            grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in (x, w)]
            results.append((y, grads, flats, log.copy()))
        return results

    def check(self, device, case):
        torch._dynamo.reset()
        log = []
        with (
            torch.library._scoped_library(next(NAMESPACES), "DEF") as library,
            torch._dynamo.config.patch(inline_single_use_invoke_subgraph=False),
            torch._inductor.config.patch(enable_auto_functionalized_v2=case.v2),
        ):
            model = define_model(library, case, log)
            expected = self.run_model(device, model, contextlib.nullcontext, log)
            if case.compile_forward:
                model = torch.compile(model, backend=BACKEND, fullgraph=True)
            # After an eager forward, these run a backward of their own in the backward.
            one_graph = case.compile_forward or case.nesting in ("plain", "region")
            compiler = torch.compile(backend=BACKEND, fullgraph=one_graph)
            actual = self.run_model(
                device,
                model,
                lambda: compiled_autograd._enable(compiler, case.dynamic),
                log,
            )
        self.assertEqual(actual, expected, atol=1e-4, rtol=1e-4)

    def test_equals_eager(self, device):
        whole = (("a", "whole"),)
        overlapping = (
            Parameter("Tensor", True, whole),
            Parameter("Tensor", False, whole),
        )

        @generated(cases(), Case(overlapping))
        def check(case):
            self.check(device, case)

        check()

    def compare(self, device, program, ops):
        def run(fn, compile_backward):
            x = torch.linspace(0.1, 1, 12, device=device, dtype=torch.float64)
            x = x.view(3, 4).requires_grad_()
            y = fn(x)
            compiler = torch.compile(backend=BACKEND)
            with torch.compiler.compiled_autograd(
                compiler, enabled=compile_backward, fallback=False
            ):
                y.square().sum().backward()
            return y, x.grad

        torch._dynamo.reset()
        counters.clear()
        expected = run(build_program(program, PLAIN_OPS), False)
        fn = build_program(program, ops)
        if program.compile_forward:
            fn = torch.compile(fn, backend=BACKEND, fullgraph=True)
        self.assertEqual(run(fn, program.compile_backward), expected)
        captured = counters["compiled_autograd"]["captures"] > 0
        self.assertEqual(captured, program.compile_backward)

    def check_program(self, device, program):
        with torch.library._scoped_library(next(NAMESPACES), "FRAGMENT") as library:
            try:
                self.compare(device, program, define_ops_with_formulas(library))
            except Exception as error:
                # Some transforms of a write to a view do not compile with any op.
                if program.transforms and program.compile_forward:
                    forward_only = replace(program, compile_backward=False)
                    try:
                        self.compare(device, forward_only, PLAIN_OPS)
                    except type(error):
                        if not isinstance(error, AssertionError):  # no wrong result
                            reject()
                    except Exception:
                        raise error from None
                raise

    def test_formulas_equal_plain_pytorch(self, device):
        steps = ("mul_", "block"), ("products", "row"), ("sin_", "column")

        @generated(programs(), Program(steps, ("grad", "jvp", "vmap")))
        def check(program):
            self.check_program(device, program)

        check()


instantiate_device_type_tests(
    TestCustomOpProperties, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
