"""What is_fullgraph_compiling() gains over is_compiling() in examples/attention.py."""

import statistics
import sys
import time
from pathlib import Path

import torch


sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from attention import CausalAttention


class Cautious(CausalAttention):
    """All that stock torch allows: no look at the data while being traced."""

    def may_read_data(self) -> bool:
        return not torch.compiler.is_compiling()


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    asking, cautious = CausalAttention(256, 4), Cautious(256, 4)
    cautious.load_state_dict(asking.state_dict())
    inputs = torch.randn(1, 4096, 256), torch.ones(1, 4096, dtype=torch.bool)
    variants = {
        "eager": asking,
        "Inductor, asking is_compiling()": torch.compile(cautious),
        "Inductor, asking is_fullgraph_compiling()": torch.compile(asking),
    }
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for variant in variants.values():
        torch.testing.assert_close(variant(*inputs), asking(*inputs))
    for _ in range(9):
        for name, variant in variants.items():
            start = time.process_time()
            variant(*inputs)
            samples[name].append(time.process_time() - start)
    eager = statistics.median(samples["eager"])
    print(f"\n{'Attention at length 4096':44}{'ms':>8}{'Over eager':>12}")
    for name, seconds in samples.items():
        median = statistics.median(seconds)
        print(f"{name:44}{median * 1e3:8.0f}{median / eager:12.2f}")


if __name__ == "__main__":
    main()
