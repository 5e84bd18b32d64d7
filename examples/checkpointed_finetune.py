"""Fine-tunes a pretrained language model with checkpoints, and compares with eager.

It accumulates gradients over batches of varying length. With dropout off, two runs must
give the same losses. With dropout on, each backward must give eager's gradients for the
same forward.
"""

import argparse
import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import transformers

import torch
from torch import Tensor
from torch._dynamo.utils import counters


TEXT = (
    "A checkpoint keeps the input of a block and forgets the rest. The backward runs the "
    "block again, with the same random numbers, and so trades time for memory. "
) * 8
ACCUMULATE = 2

# One compiler for all steps, so that each graph is compiled once.
compiled = torch.compiler.compiled_autograd(torch.compile(fullgraph=True))


def batches(ids: list[int], count: int) -> Iterator[Tensor]:
    draw = random.Random(0)
    for _ in range(count):
        length = draw.randrange(9, 24)
        starts = [draw.randrange(len(ids) - length) for _ in range(2)]
        yield torch.tensor([ids[start : start + length] for start in starts])


def train(
    models: list[Any], ids: list[int], steps: int, same_weights: bool
) -> tuple[list[float], float]:
    """Trains the first model with compiled autograd, and the second in eager."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=2e-3) for model in models]
    losses, worst = [], 0.0
    for n, batch in enumerate(batches(ids, steps * ACCUMULATE), start=1):
        pair = []
        for model, context in zip(models, (compiled, contextlib.nullcontext())):
            torch.manual_seed(n)
            loss = model(batch, labels=batch, use_cache=False).loss
            with context:
                (loss / ACCUMULATE).backward()
            pair.append(loss.item())
        torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-4)
        losses.append(pair[0])
        if n % ACCUMULATE:
            continue
        if same_weights:
            for ours, eager in zip(*(model.parameters() for model in models)):
                torch.testing.assert_close(ours.grad, eager.grad, rtol=1e-3, atol=1e-3)
                worst = max(worst, (ours.grad - eager.grad).abs().max().item())
        else:
            worst = max(worst, abs(pair[0] - pair[1]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        print(f"  step {n // ACCUMULATE} of {steps}: loss {pair[0]:.3f}", flush=True)
        if same_weights:
            models[1].load_state_dict(models[0].state_dict())
    return losses, worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--reentrant", action="store_true")
    args = parser.parse_args()
    pretrained: Any = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype="float32"
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    pretrained.gradient_checkpointing_enable({"use_reentrant": args.reentrant})

    for dropout in (False, True):
        models = [copy.deepcopy(pretrained).train() for _ in range(2)]
        for model in models:
            for module in model.modules():
                if isinstance(module, torch.nn.Dropout) and not dropout:
                    module.p = 0.0
        losses, worst = train(models, tokenizer(TEXT).input_ids, args.steps, dropout)
        print(
            f"Dropout {'on' if dropout else 'off'}: loss from {losses[0]:.3f} to {losses[-1]:.3f}, "
            f"{'gradients' if dropout else 'losses'} within {worst:.1e} of eager's; "
            f"{counters['stats']['unique_graphs']} graphs so far",
            flush=True,
        )


if __name__ == "__main__":
    main()
