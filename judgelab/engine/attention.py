"""Attention for a batch of tails that all follow one prefix, which is never copied per row."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Memory:
    """One layer's keys and values for the prompt that was read last: [groups, tokens, head]."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def at(self, tokens: Tensor | slice) -> "Memory":
        assert self.keys is not None and self.values is not None
        return Memory(self.keys[:, tokens], self.values[:, tokens])


class Sight:
    """Which keys each query may attend to, given how many positions back each one lies."""

    def __init__(self, distances: Tensor) -> None:
        self.distances = distances
        self._masks: dict[int | None, Tensor] = {}

    @classmethod
    def of_tail(cls, start: int, stop: int, device: torch.device) -> "Sight":
        positions = torch.arange(stop, dtype=torch.int32, device=device)
        return cls(positions[start:, None] - positions)

    @cached_property
    def straight(self) -> int:
        """How many of the first queries are a prompt's first tokens."""
        return int(
            (self.distances[:, 0].cpu() == torch.arange(len(self.distances))).cumprod(0).sum()
        )

    def mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            near = self.distances < (window or self.distances.shape[1])
            self._masks[window] = near & (self.distances >= 0)
        return self._masks[window]


def shared_prefix_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    scaling: float,
    memory: Memory,
    sight: Sight,
    remember: bool,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Each row attends to the tokens in `memory` that come before the tail, and to itself.

    `q` is [rows, heads, tail, head size]; `k` and `v` have one head per group. With `remember`,
    there is one row, and its keys and values take the place of those that came after them.
    """
    rows, heads, tail, size = q.shape
    groups, seen = k.shape[1], sight.mask(sliding_window)
    start = seen.shape[1] - tail
    keys = (k[0] if memory.keys is None else memory.keys)[:, :start]
    values = (v[0] if memory.values is None else memory.values)[:, :start]
    if remember:
        memory.keys, memory.values = torch.cat([keys, k[0]], 1), torch.cat([values, v[0]], 1)
        k, v = memory.keys[None], memory.values[None]
    if remember or not start:
        attend = partial(F.scaled_dot_product_attention, scale=scaling, enable_gqa=True)
        cut = 0 if sliding_window else sight.straight  # for these, the kernel skips the unseen half
        parts = [attend(q[:, :, :cut], k[:, :, :cut], v[:, :, :cut], is_causal=True)] if cut else []
        parts += [attend(q[:, :, cut:], k, v, seen[cut:])] if cut < tail else []
        return torch.cat([part.transpose(1, 2) for part in parts], 1), None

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

    seen = seen if sliding_window else seen[:, start:]  # with no window, all the prefix is in sight
    scores[..., -seen.shape[1] :].masked_fill_(~seen.repeat(heads // groups, 1), -torch.inf)

    weights = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    before = weights[..., :-tail].flatten(1, 2)
    out = (before * summed[0] if fused else before @ values).reshape_as(q)
    out += weights[..., -tail:] @ v.transpose(0, 1)
    return out.transpose(0, 1).reshape(rows, heads, tail, size).transpose(1, 2), None
