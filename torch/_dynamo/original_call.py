"""
Remembers how an autograd.Function was called, if its traced backward is not all of it.

Note [Backward functions that depend on grad mode]
Dynamo traces the backward of an autograd.Function with grad mode off. Under
create_graph=True it runs with grad mode on, and the traced graph is right for that too,
unless the function has asked for the grad mode, has set it, or has applied another
Function. Dynamo drops a no_grad() that changes nothing, and inlines the forward of that
other Function. To differentiate such a graph would silently give other numbers than eager.

So in those cases the node of autograd_function_apply gets meta["original_call"], for
whoever runs the graph with create_graph=True to call in its place. The node also gets
uses_grad_mode=True, with which it raises if its own backward is differentiated.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from .output_graph import SubgraphTracer
    from .variables import VariableTracker


class _Operand(NamedTuple):
    position: int


@dataclasses.dataclass(frozen=True)
class OriginalCall:
    function: Any
    # None if the call cannot be repeated from the node's operands.
    args: Sequence[Any] | None
    # For each result of the node, its place among the Function's. The rest are only saved.
    results: Sequence[int | None] = ()

    @classmethod
    def of(
        cls,
        function: Any,
        args: Sequence["VariableTracker"],
        tracer: "SubgraphTracer",
        returned: Any,
        results: Any,
    ) -> "OriginalCall":
        """`tracer` has traced the forward. `results` are those of its graph."""
        operands = {p.node: _Operand(i) for i, p in enumerate(tracer.lifted_freevars)}
        template: list[Any] = []
        for arg in args:
            node = getattr(getattr(arg.unwrap(), "proxy", None), "node", None)
            if node in operands:
                template.append(operands[node])
            elif arg.is_python_constant():
                template.append(arg.as_python_constant())
        if len(template) < len(args) or tracer.side_effect_stack is not None:
            return cls(function, None)
        items = [returned] if returned.is_tensor() else returned.items
        places = {item.unwrap(): i for i, item in enumerate(items)}
        return cls(function, template, [places.get(r.unwrap()) for r in results])

    def __call__(self, *operands: Any) -> tuple[Any, ...]:
        if self.args is None:
            raise NotImplementedError(
                f"{self.function.__name__}.backward depends on grad mode, so its forward "
                "would have to run again, but that has a side effect or takes an object"
            )
        args = [operands[a.position] if type(a) is _Operand else a for a in self.args]
        returned = self.function.apply(*args)
        items = returned if isinstance(returned, tuple) else (returned,)
        return tuple(None if i is None else items[i] for i in self.results)
