"""Attention in blocks of queries, by oneDNN's products.

torch's fused kernel multiplies by MKL. Where oneDNN is twice as fast, this way is the faster.
"""

import torch
from torch import Tensor

from judgelab.engine.products import ONEDNN, product

POSITIONS = 64
"""A block's size under a mask."""
SCORES = 2**19
"""Its size with no mask, so that the scores stay in cache."""

Block = tuple[slice, int, Tensor]
"""Some queries, how many keys they reach, and what to add to their scores on the last of those."""


def suits(q: Tensor, queries: int, keys: int) -> bool:
    """Whether it pays, for that many queries on one head's keys."""
    plain = q.is_cpu and q.dtype == torch.float32 and not torch.is_grad_enabled()
    return ONEDNN and plain and queries * keys > 2**16


def blocks_of(visible: Tensor) -> list[Block]:
    """The queries are the last of the keys, and see none after their own."""
    blocks = []
    tail, length = visible.shape
    step = POSITIONS * 2 ** min(2, length // 1024)  # each number of keys compiles a new kernel
    for start in range(0, tail, POSITIONS):
        reach = min(length, length - tail + (start // step + 1) * step)
        seen = visible[(rows := slice(start, start + POSITIONS)), None, :reach]
        first = int(seen.all(0).int().argmin())
        blocks.append((rows, reach, torch.where(seen[..., first:], 0.0, -torch.inf)))
    return blocks


def masked(q: Tensor, k: Tensor, v: Tensor, blocks: list[Block]) -> Tensor:
    """From and to [rows, positions, heads, size]. `k` and `v` are [rows, groups, keys, size]."""
    q = q.unflatten(2, (k.shape[1], -1)).transpose(1, 2).contiguous()
    for queries, keys, values in zip(
        *(x.flatten(0, 1).contiguous() for x in (q, k, v)), strict=True
    ):
        for rows, end, bias in blocks:
            scores = product(part := queries[rows], keys[:end])
            scores[..., -bias.shape[-1] :].add_(bias)
            part.copy_(product(torch.softmax(scores, -1, out=scores), values[:end].T))
    return q.transpose(1, 2).flatten(2, 3)


def unmasked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of each query in [groups, queries, size]."""
    outs = []
    sums = []
    for queries, keys, values in zip(q, k.contiguous(), v.contiguous(), strict=True):
        for part in queries.split(max(256, SCORES // len(keys))):
            scores = product(part, keys)
            top = scores.amax(-1)
            outs.append(product(torch.softmax(scores, -1, out=scores), values.T))
            sums.append(top - scores.amax(-1).log())
    return torch.cat(outs).view_as(q), torch.cat(sums).view(q.shape[:2])
