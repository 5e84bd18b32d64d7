"""One small program for each fault, which runs on stock and on patched torch alike.

Each returns what it got and what eager gives, the silently wrong ones first.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._higher_order_ops import map as map_op, scan, while_loop
from torch.utils.checkpoint import checkpoint


Pair = tuple[Any, Any]
FAULTS: dict[str, Callable[[], Pair]] = {}


def fault(title: str) -> Callable[[Callable[[], Pair]], None]:
    return lambda program: FAULTS.update({title: program})


def both(program: Callable[[], Any], backend: str = "aot_eager") -> Pair:
    """The program's result with its backwards compiled, and with them eager."""
    with compiled_autograd._enable(torch.compile(backend=backend), dynamic=False):
        actual = program()
    return actual, program()


def gradient(fn: Callable[[Tensor], Tensor], *shape: int, backwards: int = 1) -> Any:
    torch.manual_seed(0)
    x = torch.ones(shape, requires_grad=True)
    loss = fn(x).sum()
    for _ in range(backwards):
        loss.backward(retain_graph=backwards > 1)
    return x.grad


@torch.library.custom_op("faults::increment_", mutates_args=["x"])
def increment_(x: Tensor) -> None:
    x.add_(1)


def op_with_state(backward: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    @torch.library.custom_op(f"faults::{backward.__name__}", mutates_args=[])
    def op(x: Tensor) -> Tensor:
        return x.clone()

    def setup(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.scale = 2

    op.register_fake(torch.empty_like)
    op.register_autograd(backward, setup_context=setup)
    return op


@torch.library.custom_op("faults::cube", mutates_args=[])
def cube(x: Tensor) -> Tensor:
    return x**3


def cube_derivative(ctx: Any, vector: Tensor) -> Tensor:
    return 3 * vector * ctx.saved_tensors[0] ** 2


def save_input(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs)
    ctx.save_for_forward(*inputs)


cube.register_autograd(cube_derivative, setup_context=save_input)
if hasattr(cube, "register_jvp"):  # Stock torch has no way to give this formula.
    cube.register_jvp(cube_derivative)


class Difference(torch.nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a - b


@fault("Dropout in a reentrant checkpoint")
def _() -> Pair:
    def model(x: Tensor) -> Tensor:
        return checkpoint(
            lambda t: torch.dropout(t * 2, 0.5, True), x, use_reentrant=True
        )

    return both(lambda: gradient(model, 64), "inductor")


@fault("Reentrant checkpoint of an offloaded input")
def _() -> Pair:
    def model(x: Tensor) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().clone(), lambda t: t
        ):
            return checkpoint(lambda t: t * x, x + 1, use_reentrant=True)

    return both(lambda: gradient(model, 2))


@fault("Final callback, as FSDP2 queues one")
def _() -> Pair:
    def program() -> list[int]:
        ran: list[int] = []

        @torch.compiler.disable
        def hook(grad: Tensor) -> None:
            torch.autograd.graph.queue_callback(lambda: ran.append(1))

        gradient(lambda x: (x.register_hook(hook), x * 2)[1], 2)
        return ran

    return both(program)


@fault("Write to ctx, then a second backward")
def _() -> Pair:
    def counting(ctx: Any, grad: Tensor) -> Tensor:
        ctx.scale += 1
        return grad * ctx.scale

    op = op_with_state(counting)
    return both(lambda: gradient(op, 2, backwards=2))


@fault("Mutating op on a slice at an offset")
def _() -> Pair:
    def bump(buffer: Tensor) -> None:
        increment_(buffer[:2])

    actual, expected = torch.zeros(12), torch.zeros(12)
    torch.compile(bump)(actual[2:8])
    bump(expected[2:8])
    return actual, expected


@fault("jvp of a custom op: a zero tangent")
def _() -> Pair:
    # Forward mode loads decompositions that torch itself scripts.
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
    x = torch.ones(2)
    return torch.func.jvp(cube, (x,), (x,)), torch.func.jvp(lambda t: t**3, (x,), (x,))


@fault("Re-export with keywords reordered")
def _() -> Pair:
    a, b = torch.ones(2), torch.zeros(2)
    first = torch.export.export(Difference(), (), {"a": a, "b": b}).module()
    again = torch.export.export(first, (), {"b": b, "a": a}).module()
    return again(a=a, b=b), a - b


@fault("Re-export of a module with a hook")
def _() -> Pair:
    inputs = torch.ones(2), torch.zeros(2)
    first = torch.export.export(Difference(), inputs).module()
    first.register_forward_hook(lambda module, args, output: output * 2)
    return torch.export.export(first, inputs).module()(*inputs), first(*inputs)


@fault("Re-export with check_guards=False")
def _() -> Pair:
    class Parity(torch.nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x + x.shape[0] % 2 if x.shape[0] % 2 else -x

    example, shapes = (torch.ones(4),), ({0: torch.export.Dim.AUTO},)
    first = torch.export.export(Parity(), example, dynamic_shapes=shapes)
    module = first.module(check_guards=False)
    again = torch.export.export(module, example, dynamic_shapes=shapes).module()
    try:
        return again(torch.ones(3)), Parity()(torch.ones(3))
    except AssertionError as refusal:  # as the first export refuses it
        return "Guard failed" in str(refusal), True


@fault("del ctx.x in a backward")
def _() -> Pair:
    def releasing(ctx: Any, grad: Tensor) -> Tensor:
        result = grad * ctx.scale
        del ctx.scale
        return result

    op = op_with_state(releasing)
    return both(lambda: gradient(op, 2))


@fault("torch.func.grad of a custom op")
def _() -> Pair:
    x = torch.tensor(2.0)
    return torch.func.grad(cube)(x), 3 * x**2


@fault("Formula for an in-place custom op")
def _() -> Pair:
    @torch.library.custom_op(
        "faults::cube_", mutates_args=["x"], tags=torch.Tag.inplace
    )
    def cube_(x: Tensor) -> Tensor:
        return x.pow_(3)

    cube_.register_autograd(cube_derivative, setup_context=save_input)
    return gradient(lambda x: cube_(x + 1), 2), gradient(lambda x: (x + 1).pow_(3), 2)


@fault("Checkpoint under fullgraph=True")
def _() -> Pair:
    def model(x: Tensor) -> Tensor:
        return checkpoint(lambda t: t.sin().exp(), x, use_reentrant=False)

    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with compiled_autograd._enable(compiler, dynamic=False):
        actual = gradient(model, 2)
    return actual, gradient(model, 2)


def control_flow(name: str, model: Callable[[Tensor], Tensor]) -> None:
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    fault(f"{name} in a backward")(lambda: both(lambda: gradient(compiled, 3, 2)))


control_flow("cond", lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
control_flow(
    "while_loop",
    lambda x: while_loop(
        lambda i, t: i < 3, lambda i, t: (i + 1, t.sin()), (torch.tensor(0), x)
    )[1],
)
control_flow("scan", lambda x: scan(lambda c, r: (c * r, c + r), x[0].sin(), x)[1])
control_flow("map", lambda x: map_op(lambda row, *_: row.sin(), x))


@fault("torch.compiler.compiled_autograd()")
def _() -> Pair:
    with torch.compiler.compiled_autograd(torch.compile(backend="aot_eager")):
        actual = gradient(torch.sin, 2), torch._dynamo.config.compiled_autograd
    return actual, (gradient(torch.sin, 2), True)


@fault("is_fullgraph_compiling(), both modes")
def _() -> Pair:
    def add(x: Tensor) -> Tensor:
        return x + int(torch.compiler.is_fullgraph_compiling())

    modes = False, True, False
    wrappers = [torch.compile(add, backend="eager", fullgraph=mode) for mode in modes]
    return [bool(wrapper(torch.zeros(1))) for wrapper in wrappers], modes


RIGHT = "right"


def verdict(program: Callable[[], Pair]) -> str:
    torch._dynamo.reset()
    try:
        actual, expected = program()
    except Exception as error:
        missing = isinstance(error, AttributeError) and "module 'torch" in str(error)
        return "missing" if missing else f"raises {type(error).__name__}"
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(actual, expected)
        return RIGHT
    return "SILENTLY WRONG"


def verdicts() -> dict[str, str]:
    return {title: verdict(program) for title, program in FAULTS.items()}
