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
    fused = q.is_cpu and not sliding_window and q.dtype.itemsize >= 4
    if fused:  # the prefix counts as one key: its score is its log-sum-exp, its value its output
        summed, on_prefix = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q.flatten(1, 2)[None], keys[None], values[None], scale=1.0
        )
    else:
        on_prefix = q.flatten(1, 2) @ keys.mT
    scores = torch.cat([on_prefix.reshape(*q.shape[:3], -1), q @ k.transpose(0, 1).mT], dim=-1)

    first = 0 if sliding_window else start  # with no window, all of the prefix is in sight
    seen = _in_sight(queries, range(first, start + tail), sliding_window, q.device)
    scores[..., -seen.shape[1] :].masked_fill_(~seen.repeat(heads // groups, 1), -torch.inf)

    weights = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    before = weights[..., :-tail].flatten(1, 2)
    out = (before * summed[0] if fused else before @ values).reshape_as(q)
    out += weights[..., -tail:] @ v.transpose(0, 1)
    return out.transpose(0, 1).reshape(rows, heads, tail, size).transpose(1, 2), None
