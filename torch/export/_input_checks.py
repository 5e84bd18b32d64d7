"""
The checks that an exported module runs on its flattened inputs.

Note [Input checks of an exported module]
An exported graph is correct only for inputs that meet the constraints of its export.
One InputChecks object holds those constraints as conditions on the flat inputs. The
graph's _guards_fn runs them, or a forward pre-hook does if there is no _guards_fn. They
are plain Python, so a tracer that traces the module also traces them. They then become
its guards, or runtime assertions if a size is data-dependent. That keeps a second
export from accepting more inputs than the first.
"""

import ast
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TYPE_CHECKING

import sympy

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Node, Proxy
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    guard_or_true,
    SYMPY_INTERP,
)

from ._guard_sources import (
    flat_source,
    input_names,
    inputs_of,
    is_resolved,
    rename_inputs,
    user_inputs,
)


if TYPE_CHECKING:
    from .exported_program import ExportedProgram


# Inputs of exactly these types are pytree leaves, and are not symbolic or fake.
PLAIN_TYPES = frozenset(
    {torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None)}
)


# For the checks that earlier releases did not make, which a working program may now fail.
_OPT_OUT = (
    ". The graph was exported under this condition, and may be wrong without it. Earlier "
    "releases did not check it here. Export with inputs and dynamic_shapes that cover "
    "this call, or set `module.validate_inputs = False` to skip the input checks."
)


class Check(NamedTuple):
    # See Note [Guards name inputs by flat index]. A condition refers to the value that
    # input i had at export as constants[i], so that no user string becomes code.
    condition: str
    message: str


class InputChecks:
    """See Note [Input checks of an exported module]"""

    def __init__(
        self,
        checks: Sequence[Check],
        constants: dict[int, object],
        num_inputs: int,
        enabled: bool = True,
    ) -> None:
        self.checks = checks
        self.constants = constants
        self.num_inputs = num_inputs
        self.enabled = enabled
        self._hold, self._enforce = _compile(checks, constants, num_inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputChecks, (self.checks, self.constants, self.num_inputs, self.enabled)

    def run(self, inputs: Sequence[Any]) -> None:
        if not self.enabled:
            return
        if is_dynamo_compiling():
            self._enforce(*inputs)
        elif not (PLAIN_TYPES.issuperset(map(type, inputs)) and self._hold(*inputs)):
            # A tracer gets the checks from the ShapeEnv, so record no nodes for them.
            with disable_proxy_modes_tracing():
                self._enforce(*inputs)

    def find_error(self, inputs: Sequence[Any]) -> AssertionError | None:
        """Returns the error that run() raises, if any. Under Dynamo it is raised."""
        if is_dynamo_compiling():
            self.run(inputs)
            return None
        try:
            self.run(inputs)
        except AssertionError as e:
            return e
        return None


def make_input_checks(ep: "ExportedProgram", exact: bool) -> InputChecks:
    """
    Builds the checks for `ep`. With `exact`, it adds what
    _check_input_constraints_for_graph requires beyond what the graph needs: the exact
    type of each constant input, and the form of each derived dim.
    """
    from ._unlift import _get_input_guards_for_graph  # which imports this module

    nodes, names = user_inputs(ep), input_names(ep)
    checks, constants = [], {}
    for i, node in enumerate(nodes):
        if "val" not in node.meta:
            continue
        value = node.meta["val"]
        if isinstance(value, (int, float, str)):
            constants[i] = value
        typed = exact or _type_may_matter(ep, value)
        for condition, text in _value_checks(i, names[i], value, exact, typed):
            is_new = exact or not condition.startswith(flat_source(i))
            checks.append(Check(condition, f"Guard failed: {text}{_OPT_OUT * is_new}"))

    guards = _get_input_guards_for_graph(nodes, ep.range_constraints) + ep._guards_code
    if exact:
        guards += _derived_dim_guards(nodes)
    for guard in dict.fromkeys(guards):
        if not is_resolved(guard):
            text = f"the saved guard {guard} names no input, so it cannot be checked"
            checks.append(Check("False", f"Guard failed: {text}{_OPT_OUT}"))
            continue
        text = _without_parentheses(rename_inputs(guard, names.__getitem__))
        checks.append(Check(guard, f"Guard failed: {text}{_OPT_OUT * exact}"))
    return InputChecks(checks, constants, len(nodes))


def _value_checks(
    index: int, name: str, value: object, exact: bool, typed: bool
) -> Iterator[tuple[str, str]]:
    """Yields the condition and message of each check that is not about a size."""
    source, constant = flat_source(index), f"constants[{index}]"
    if isinstance(value, torch.Tensor):
        rank = value.dim()
        yield f"getattr({source}, 'ndim', 0) == {rank}", f"{name}.dim() == {rank}"
        if rank == 0:
            # Unless `exact`, a Python number is accepted for a 0-dim tensor.
            kind = "is_tensor" if exact else "is_not_none"
            yield f"{kind}({source})", f"{name} is a tensor"
    elif value is None:
        yield f"is_none({source})", f"{name} is None"
    elif isinstance(value, (int, torch.SymInt)):
        yield f"is_not_float({source})", f"{name} is an int"

    if isinstance(value, (int, float, str)):
        if typed:
            yield (
                f"has_type({source}, {constant})",
                f"{name} is a {type(value).__name__}",
            )
        if isinstance(value, float) and math.isnan(value):
            yield f"{source} != {source}", f"math.isnan({name})"
        else:
            yield f"{source} == {constant}", f"{name} == {value!r}"


def _type_may_matter(ep: "ExportedProgram", value: object) -> bool:
    """
    Whether an equal number of another type, as 3 is for 3.0, may give another dtype. It
    may if an op gets such a number, and no tensor that is of a wider kind anyway.
    """
    if not isinstance(value, (int, float)):
        return False
    if not (value % 1 == 0 if isinstance(value, float) else value in (0, 1)):
        return False

    def is_wide(x: object) -> bool:
        if isinstance(value, float):
            return isinstance(x, torch.Tensor) and (
                x.is_floating_point() or x.is_complex()
            )
        return isinstance(x, torch.Tensor) and x.dtype != torch.bool

    return any(
        type(value) in map(type, node.args)
        and node.kwargs.get("dtype") is None
        and not any(is_wide(n.meta.get("val")) for n in node.all_input_nodes)
        for module in ep.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
    )


def _derived_dim_guards(nodes: Sequence[Node]) -> Iterator[str]:
    """Yields guards that all sizes of the form a*s + b give the same integer s."""
    roots: dict[sympy.Expr, str] = {}
    for i, node in enumerate(nodes):
        for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if not isinstance(size, torch.SymInt):
                continue
            expr: Any = size.node.expr
            offset, rest = expr.as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            if not symbol.is_Symbol:
                continue
            root = f"{flat_source(i)}.size()[{dim}]"
            if offset != 0:
                root = f"({root} + {-offset})"
            if factor != 1:
                yield f"{root} % {factor} == 0"
                root = f"{root} // {factor}"
            if roots.setdefault(symbol, root) != root:
                yield f"{root} == {roots[symbol]}"


def _without_parentheses(text: str) -> str:
    try:
        return ast.unparse(ast.parse(text, mode="eval"))
    except SyntaxError:  # the repr of a key need not be Python
        return text
    except RecursionError as e:  # a sum of very many sizes
        warnings.warn(f"ast.unparse failed for guard expression: {e}", stacklevel=2)
        return text


def _compile(
    checks: Sequence[Check], constants: dict[int, object], num_inputs: int
) -> tuple[Callable[..., bool], Callable[..., None]]:
    """
    Generates two functions from the checks: one that returns whether they all hold, for
    real inputs, and one that raises if they do not.
    """
    arguments = ", ".join(f"arg{i}" for i in range(num_inputs))
    hold, enforce = [f"def hold({arguments}):"], [f"def enforce({arguments}):"]
    sized: set[int] = set()
    for n, (condition, _) in enumerate(checks):
        code = rename_inputs(condition, "arg{}".format)
        for i in inputs_of(condition):
            if f"arg{i}.size()" in code:
                code = code.replace(f"arg{i}.size()", f"size{i}")
                if i not in sized:
                    sized.add(i)
                    hold.append(f"size{i} = arg{i}.shape")
                    enforce.append(f"size{i} = arg{i}.size()")
        hold.append(f"if not ({code}): return False")
        enforce.append(f"holds = {_without_short_circuits(code)}")
        enforce.append(f"if holds is not True: require(holds, messages[{n}])")

    scope: dict[str, Any] = {
        **SYMPY_INTERP,
        **_HELPERS,
        "inf": math.inf,
        "constants": constants,
        "messages": [check.message for check in checks],
    }
    for lines in ([*hold, "return True"], [*enforce, "return"]):
        exec("\n    ".join(lines), scope)
    return scope["hold"], scope["enforce"]


def _without_short_circuits(code: str) -> str:
    """
    Rewrites `or` and `and` to | and &. Tracing `a or b` would guard on `a` alone, and
    so accept fewer inputs.
    """

    class Rewrite(ast.NodeTransformer):
        def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
            self.generic_visit(node)
            op = ast.BitOr() if isinstance(node.op, ast.Or) else ast.BitAnd()
            return functools.reduce(lambda a, b: ast.BinOp(a, op, b), node.values)

    if " or " not in code and " and " not in code:
        return code
    return ast.unparse(Rewrite().visit(ast.parse(code, mode="eval")))


def _require(holds: Any, message: str) -> None:
    if not isinstance(holds, (bool, torch.SymBool)):  # under fx or jit tracing
        torch._assert(holds, message)
    elif not guard_or_false(holds):
        torch._assert(guard_or_true(holds), message)
        torch._check(holds)  # Data-dependent: becomes a runtime assertion.


def _is_float(x: object) -> bool:
    if isinstance(x, torch.Tensor):
        return x.is_floating_point()
    return not isinstance(x, int) and (
        isinstance(x, (float, torch.SymFloat))
        or (isinstance(x, numbers.Number) and not isinstance(x, numbers.Integral))
    )


# An fx.Proxy may stand for any value, so it passes all of these type checks.
_HELPERS: dict[str, Callable[..., object]] = {
    "require": _require,
    "is_none": lambda x: x is None or isinstance(x, Proxy),
    "is_not_none": lambda x: x is not None,
    "is_not_float": lambda x: not _is_float(x),
    "is_tensor": lambda x: isinstance(x, (torch.Tensor, Proxy)),
    "has_type": lambda x, like: (
        type(x) is type(like) or isinstance(x, (torch.SymInt, Proxy))
    ),
}
