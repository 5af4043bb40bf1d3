"""Attention for a batch of tails that all follow one prefix, which is never copied per row."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Memory:
    """One layer's keys and values for the prompt that was read last: [groups, tokens, head]."""

    keys: Tensor | None = None
    values: Tensor | None = None


def _in_sight(
    queries: range, keys: range, sliding_window: int | None, device: torch.device
) -> Tensor:
    """Whether the token at each of `queries` may attend to the one at each of `keys`."""
    query, key = (torch.arange(span.start, span.stop, device=device) for span in (queries, keys))
    distance = query[:, None] - key
    return (distance >= 0) & (distance < (sliding_window or keys.stop))


def shared_prefix_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    scaling: float,
    memory: Memory,
    start: int,
    remember: bool,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Each row attends to the first `start` tokens in `memory`, and to itself.

    `q` is [rows, heads, tail, head size]; `k` and `v` have one head per group. With `remember`,
    there is one row, and its keys and values take the place of those from `start` on.
    """
    rows, heads, tail, size = q.shape
    groups, queries = k.shape[1], range(start, start + tail)
    keys = (k[0] if memory.keys is None else memory.keys)[:, :start]
    values = (v[0] if memory.values is None else memory.values)[:, :start]
    if remember:
        memory.keys, memory.values = torch.cat([keys, k[0]], 1), torch.cat([values, v[0]], 1)
        k, v = memory.keys[None], memory.values[None]
    if remember or not start:
        causal = not start and not sliding_window  # it lets the kernel skip the unseen half
        seen = None if causal else _in_sight(queries, range(start + tail), sliding_window, q.device)
        out = F.scaled_dot_product_attention(
            q, k, v, seen, is_causal=causal, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None

    # With groups first, all rows' queries meet a group's prefix in one matrix product.
    q = (q * scaling).reshape(rows, groups, -1, size).transpose(0, 1).contiguous()
    on_prefix = (q.flatten(1, 2) @ keys.mT).view(*q.shape[:3], start)
    scores = torch.cat([on_prefix, q @ k.transpose(0, 1).mT], dim=-1)

    first = 0 if sliding_window else start  # with no window, all of the prefix is in sight
    seen = _in_sight(queries, range(first, start + tail), sliding_window, q.device)
    scores[..., first:].masked_fill_(~seen.repeat(heads // groups, 1), -torch.inf)

    weights = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    out = (weights[..., :start].flatten(1, 2) @ values).view_as(q)
    out += weights[..., start:] @ v.transpose(0, 1)
    return out.transpose(0, 1).reshape(rows, heads, tail, size).transpose(1, 2), None
