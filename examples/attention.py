"""Attention that takes SDPA's causal fast path wherever a graph break is allowed."""

import torch
import torch.nn.functional as F
from torch import Tensor


class CausalAttention(torch.nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = torch.nn.Linear(width, 3 * width)
        self.out = torch.nn.Linear(width, width)

    def may_read_data(self) -> bool:
        return not torch.compiler.is_fullgraph_compiling()

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        """`keep` is false for the tokens that are padding."""
        unpadded = self.may_read_data() and bool(keep.all())
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if unpadded:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            causal = keep.new_ones(x.shape[1], x.shape[1]).tril()
            y = F.scaled_dot_product_attention(q, k, v, causal & keep[:, None, None])
        return self.out(y.transpose(1, 2).flatten(2))
