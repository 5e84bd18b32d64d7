"""Fine-tunes a small language model with all five features, checking each against eager."""

import argparse
import contextlib
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import transformers
from ops import soft_cap

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters


TEXT = "A backward pass is a program too, and so a compiler can make it faster. " * 12
BATCH, LENGTH, STEPS = 4, 32, 5

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Model(torch.nn.Module):
    history: Tensor

    def __init__(self, body: torch.nn.Module) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("history", torch.zeros(STEPS))

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        # Looking at the mask costs a graph break, so only where one is allowed.
        if (
            mask is not None
            and not torch.compiler.is_fullgraph_compiling()
            and mask.all()
        ):
            mask = None
        logits = self.body(tokens, attention_mask=mask, use_cache=False).logits
        return soft_cap(logits, self.history, 300.0)


class NextToken(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.inner(tokens, mask)[:, -1].log_softmax(-1)


def load(name: str | None) -> tuple[Model, Tensor]:
    torch.manual_seed(0)
    if name is None:
        config = transformers.GPT2Config(
            vocab_size=256,
            n_embd=64,
            n_layer=2,
            n_head=4,
            bos_token_id=0,
            eos_token_id=0,
        )
        body, ids = transformers.GPT2LMHeadModel(config), list(TEXT.encode())
    else:
        try:
            body = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype="float32"
            )
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise SystemExit(
                f"Cannot load {name} as a causal language model: {cause}"
            ) from None
        ids = tokenizer(TEXT).input_ids
    # Dropout is off, so that two runs can be compared.
    return Model(body).eval(), torch.tensor(ids[: BATCH * LENGTH]).view(BATCH, LENGTH)


def loss_of(model: Model, tokens: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(model(tokens)[:, :-1].mT, tokens[:, 1:])


def train(model: Model, tokens: Tensor, context: Context) -> Tensor:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=2e-3), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, tokens)
        with context():
            loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def backward_ratio(model: Model, tokens: Tensor, context: Context) -> float:
    """The median CPU time of a compiled backward over that of an eager one."""

    def seconds(context: Context) -> float:
        model.zero_grad()
        loss = loss_of(model, tokens)
        with context():
            start = time.process_time()
            loss.backward()
            return time.process_time() - start

    seconds(context)
    pairs = [(seconds(context), seconds(contextlib.nullcontext)) for _ in range(15)]
    return statistics.median(compiled / eager for compiled, eager in pairs)


def stock_backward_ratio(name: str | None) -> float:
    """The same measure through the private API, which is all that stock torch has."""
    return backward_ratio(
        *load(name), lambda: compiled_autograd._enable(torch.compile, dynamic=False)
    )


def _agree(actual: object, expected: object) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def run(name: str | None) -> float:
    """Raises if anything differs from eager. Returns the backward's ratio of times."""
    model, tokens = load(name)
    reference = copy.deepcopy(model)

    print(
        f"Fine-tuning for {STEPS} steps; the first compiles with Inductor", flush=True
    )
    losses = train(model, tokens, torch.compiler.compiled_autograd)
    _agree(losses, train(reference, tokens, contextlib.nullcontext))
    _agree(model.state_dict(), reference.state_dict())
    graphs, breaks = counters["stats"]["unique_graphs"], counters["graph_break"].total()
    print("  losses, equal to eager's:", *(f"{loss:.3f}" for loss in losses))
    print(
        "  gradient peaks from the mutating op:", *(f"{x:.4f}" for x in model.history)
    )
    print(f"  backward graphs: {graphs}, graph breaks: {breaks}")
    ratio = backward_ratio(model, tokens, torch.compiler.compiled_autograd)

    print("Branching on is_fullgraph_compiling()", flush=True)
    mask = torch.ones_like(tokens)
    with torch.no_grad():
        for fullgraph in (False, True):
            counter = CompileCounter()
            compiled = torch.compile(model, backend=counter, fullgraph=fullgraph)
            _agree(compiled(tokens, mask), model(tokens, mask))
            print(
                f"  fullgraph={fullgraph}: equals eager, graphs: {counter.frame_count}"
            )

    print("Exporting, wrapping, and exporting again through Dynamo", flush=True)
    exported = torch.export.export(model, (tokens, mask)).module()
    again = torch.export.export(
        NextToken(exported), (tokens, mask), strict=True
    ).module()
    _agree(again(tokens.flip(1), mask), NextToken(model)(tokens.flip(1), mask))
    try:
        again(tokens[:, :8], mask[:, :8])
    except AssertionError as refusal:
        print(f"  equals eager, and refuses another length: {refusal}", flush=True)
    else:
        raise AssertionError(
            "the exported model took a length that it was not made for"
        )
    return ratio


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder; default: a tiny GPT-2")
    return parser


if __name__ == "__main__":
    print(f"Compiled backward over eager: {run(parser().parse_args().model):.2f}")
