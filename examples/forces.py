"""Fits a force field to the forces of a Morse potential, in eager and compiled."""

import copy
import time

import torch
from torch import nn, Tensor
from torch._dynamo.utils import counters


MOLECULES, ATOMS, STEPS = 64, 8, 60


def distances(positions: Tensor) -> Tensor:
    first, second = torch.triu_indices(ATOMS, ATOMS, 1)
    return (positions[:, first] - positions[:, second]).square().sum(-1).sqrt()


def morse(positions: Tensor) -> Tensor:
    return (1 - (1.5 - distances(positions)).exp()).square().sum(1)


class Energy(nn.Module):
    """A sum over the pairs of atoms, of a learned function of their distance."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(0, 5, width))
        self.pair = nn.Sequential(
            nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False)
        )

    def forward(self, positions: Tensor) -> Tensor:
        basis = (-2 * (distances(positions)[..., None] - self.centres).square()).exp()
        return self.pair(basis).sum((1, 2))


def forces(energy: Tensor, positions: Tensor) -> Tensor:
    return -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def train(model: Energy) -> tuple[list[float], float]:
    """Returns the losses, and the seconds of the fastest step."""
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    losses, seconds = [], []
    for _ in range(STEPS):
        positions = torch.randn(MOLECULES, ATOMS, 3, requires_grad=True)
        target = forces(morse(positions), positions).detach()
        start = time.perf_counter()
        loss = nn.functional.mse_loss(forces(model(positions), positions), target)
        loss.backward()
        seconds.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, min(seconds)


def main() -> None:
    torch.manual_seed(0)
    model = Energy()
    expected, eager = train(copy.deepcopy(model))
    model.compile()
    losses, compiled = train(model)

    torch.testing.assert_close(losses[:10], expected[:10], rtol=1e-3, atol=0)
    assert not counters["aot_autograd"]["double_backward_eager"]
    print(f"The error of the forces fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    print(f"A compiled step takes {compiled / eager:.2f} of eager's time.")


if __name__ == "__main__":
    main()
