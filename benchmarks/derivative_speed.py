"""A step of a physics-informed network, whose loss has a second derivative, over eager's.

The last row needs `pip install jax`, and is left out without it.
"""

import copy
import functools
import importlib
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

from measuring import RUNS

import torch
from torch import nn, Tensor
from torch._dynamo.utils import counters


TURNS, VISCOSITY = 15, 0.01

# Returns the gradient of each parameter.
Step = Callable[[], list[Any]]


def derivative(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def burgers(model: nn.Module, points: Tensor) -> Tensor:
    x = points.detach().requires_grad_()
    u = model(x)
    du = derivative(u, x)
    bend = derivative(du[:, 0], x)[:, 0]
    return (du[:, 1] + u[:, 0] * du[:, 0] - VISCOSITY * bend).square().mean()


def torch_step(
    model: nn.Module, points: Tensor, compiles: bool = False, context: bool = False
) -> Step:
    model = copy.deepcopy(model)
    if compiles:
        model.compile()

    @torch.compiler.compiled_autograd(enabled=context)
    def step() -> list[Any]:
        model.zero_grad()
        burgers(model, points).backward()
        return [p.grad for p in model.parameters()]

    return step


def traced_step(model: nn.Module, points: Tensor) -> Step:
    @torch.compile(fullgraph=True)
    def step() -> list[Any]:
        return list(torch.autograd.grad(burgers(model, points), [*model.parameters()]))

    settings: Any = torch._dynamo.config
    with settings.patch(trace_autograd_ops=True):
        step()
    return step


def jax_step(model: nn.Module, points: Tensor) -> Step:
    os.environ["PJRT_NPROC"] = "1"  # one thread, as torch has
    jax: Any = importlib.import_module("jax")
    parameters = [jax.numpy.array(p.detach().numpy()) for p in model.parameters()]
    x = jax.numpy.array(points.numpy())

    def loss(parameters: list[Any], x: Any) -> Any:
        def network(x: Any) -> Any:
            for i in range(0, len(parameters), 2):
                x = (jax.nn.silu(x) if i else x) @ parameters[i].T + parameters[i + 1]
            return x[:, 0]

        slope = jax.grad(lambda x: network(x).sum())
        du, bend = slope(x), jax.grad(lambda x: slope(x)[:, 0].sum())(x)[:, 0]
        return ((du[:, 1] + network(x) * du[:, 0] - VISCOSITY * bend) ** 2).mean()

    gradients = jax.jit(jax.grad(loss))
    return lambda: jax.block_until_ready(gradients(parameters, x))


def seconds(step: Step) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    hidden = [m for _ in range(3) for m in (nn.Linear(32, 32), nn.SiLU())]
    model = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), *hidden, nn.Linear(32, 1))
    points = torch.rand(4096, 2)
    eager = torch_step(model, points)
    steps: dict[str, Callable[[nn.Module, Tensor], Step]] = {
        "The context": functools.partial(torch_step, context=True),
        "A compiled model": functools.partial(torch_step, compiles=True),
        "Both": functools.partial(torch_step, compiles=True, context=True),
        "One graph, with trace_autograd_ops": traced_step,
    }
    if importlib.util.find_spec("jax"):
        steps["jax.jit"] = jax_step

    print(f"\n{'A step with a second derivative':40}{'Over eager':>12}")
    for name, make in steps.items():
        torch.compiler.reset()
        step = make(model, points)
        actual = [torch.from_dlpack(grad) for grad in step()]
        torch.testing.assert_close(actual, eager(), rtol=1e-3, atol=1e-6)
        turns = [seconds(step) / seconds(eager) for _ in range(RUNS * TURNS)]
        print(f"{name:40}{statistics.median(turns):12.2f}", flush=True)
    assert not counters["compiled_autograd"]["fallbacks"]
    assert not counters["aot_autograd"]["double_backward_eager"]


if __name__ == "__main__":
    main()
