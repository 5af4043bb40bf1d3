"""Attention for one sequence, and for a batch of tails that share their prompts' keys and values.

A tail attends to three stretches: the nodes that all the prompts share, the rest of its own prompt,
and itself. The first is by far the longest. A fused kernel takes it for all rows at once, and it
then counts as one key: its score is its log-sum-exp, and its value is its output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from judgelab.engine import blocked
from judgelab.judges.devices import to_device, widened

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which is compiled anew for every length of prompt."""


@dataclass(frozen=True)
class Scoring:
    """How one layer scores a key: a `scale`, a sliding `window`, and a soft `cap` on the score."""

    scale: float
    window: int | None = None
    cap: float | None = None

    def __call__(self, products: Tensor) -> Tensor:
        if self.cap:
            return torch.tanh(products * (self.scale / self.cap)) * self.cap
        return products * self.scale


@dataclass
class KVCache:
    """One layer's keys and values: [groups, tokens, head size]."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def at(self, tokens: Tensor | slice) -> "KVCache":
        assert self.keys is not None and self.values is not None
        return KVCache(self.keys[:, tokens], self.values[:, tokens])


class AttentionMask:
    """Which keys each query may attend to, given how many positions back each one lies.

    The first `straight` queries are a prompt's first tokens, and need no mask.
    """

    def __init__(self, distances: Tensor, straight: int = 0) -> None:
        self.distances = distances
        self.straight = straight
        self._masks: dict[int | None, Tensor] = {}
        self._biases: dict[int | None, Tensor] = {}
        self._blocks: dict[int | None, list[blocked.Block]] = {}

    @classmethod
    def of_tail(cls, start: int, stop: int, device: torch.device) -> "AttentionMask":
        positions = torch.arange(stop, dtype=torch.int32, device=device)
        return cls(positions[start:, None] - positions, 0 if start else stop)

    def weights(self, products: Tensor, scoring: Scoring) -> Tensor:
        """Attention weights, from the products of queries and keys."""
        return scoring(products).masked_fill(~self.visible(scoring.window), -torch.inf).softmax(-1)

    def visible(self, window: int | None) -> Tensor:
        if window not in self._masks:
            near = self.distances < (window or self.distances.shape[-1])
            self._masks[window] = near & (self.distances >= 0)
        return self._masks[window]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        cache: KVCache | None,
    ) -> Tensor:
        """From and to [rows, positions, heads, head size]; `k` and `v` have one head per group.

        With a `cache`, there is one row. It follows the first tokens there, and takes the place
        of the others.
        """
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        tail, length = self.distances.shape
        if cache:
            if tail < length:
                assert cache.keys is not None and cache.values is not None
                k = torch.cat([cache.keys[None, :, : length - tail], k], 2)
                v = torch.cat([cache.values[None, :, : length - tail], v], 2)
            cache.keys = k[0]
            cache.values = v[0]
        if scoring.cap or not q.is_cpu:  # only the CPU's kernel takes groups with a mask
            k, v = (
                part[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2)
                for part in (k, v)
            )
        if scoring.cap:  # no fused kernel caps its scores
            weights = self.weights(widened(q) @ widened(k).mT, scoring)
            return (weights.to(v.dtype) @ v).transpose(1, 2)
        window = scoring.window
        if blocked.suits(q, tail * q.shape[1] // k.shape[1], length):
            if window not in self._blocks:
                self._blocks[window] = blocked.blocks_of(self.visible(window))
            return blocked.masked(q.transpose(1, 2) * scoring.scale, k, v, self._blocks[window])
        cut = 0 if window and window < length else self.straight
        if cut < tail and window not in self._biases:
            self._biases[window] = q.new_zeros(tail - cut, length).where(
                self.visible(window)[cut:], -torch.inf
            )
        attend = partial(F.scaled_dot_product_attention, scale=scoring.scale, enable_gqa=q.is_cpu)
        with sdpa_kernel(_KERNELS):
            parts = (
                [attend(q[:, :, :cut], k[:, :, :cut], v[:, :, :cut], is_causal=True)] if cut else []
            )
            parts += [attend(q[:, :, cut:], k, v, self._biases[window])] if cut < tail else []
        return torch.cat([part.transpose(1, 2) for part in parts], 1)


def can_fuse(like: Tensor, size: int) -> bool:
    """Whether a kernel gives the log-sum-exp, for this device and dtype, and heads of `size`."""
    if like.is_cuda:
        suits = like.dtype.itemsize == 2 and size % 8 == 0 and size <= 256
        return suits and _is_ampere(like) and torch.backends.cuda.is_flash_attention_available()
    return like.is_cpu and like.dtype.itemsize >= 4


def _is_ampere(like: Tensor) -> bool:
    """Or newer. Older GPUs have no FlashAttention, and no bfloat16 product that ends in float32."""
    return torch.cuda.get_device_capability(like.device) >= (8, 0)


class Tails:
    """A row holds one tail of `length` tokens for each of the `prefixes`, side by side.

    A prefix is the nodes of a tree that come before its tail.
    """

    def __init__(self, prefixes: Sequence[list[int]], length: int, like: Tensor, size: int) -> None:
        self.starts = np.array([len(nodes) for nodes in prefixes])
        self.nodes = np.zeros((len(prefixes), self.starts.max()), np.int64)
        for row, nodes in zip(self.nodes, prefixes, strict=True):
            row[: len(nodes)] = nodes
        self.length = length
        self.device = like.device
        self.fused = can_fuse(like, size)
        self._layouts: dict[tuple, tuple[int, Tensor, Tensor]] = {}

    def _layout(self, scoring: Scoring) -> tuple[int, Tensor, Tensor]:
        """How many nodes are shared, each prompt's other nodes, and what to add to the scores."""
        window, fused = kind = scoring.window, self.fused and not scoring.cap
        if kind not in self._layouts:
            places = np.arange(self.nodes.shape[1])
            reach = self.nodes.shape[1] + self.length
            narrow = window is not None and window < reach
            reach = min(reach, window or reach)
            shared = int((self.nodes == places).all(0).sum()) if fused and not narrow else 0
            first = max(shared, self.starts.min() - reach)
            steps = np.arange(self.length)[:, None]
            ahead = self.starts[:, None, None] - places[first:]
            own = np.tile(steps - steps.T, (len(ahead), 1, 1))
            distances = np.concatenate([np.where(ahead > 0, ahead + steps, -1), own], -1)
            bias = np.where((distances >= 0) & (distances < reach), 0, -np.inf).astype(np.float32)
            self._layouts[kind] = (
                shared,
                to_device(self.nodes[:, first:], self.device),
                to_device(bias[:, None, None], self.device),
            )
        return self._layouts[kind]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        cache: KVCache | None,
    ) -> Tensor:
        """As `AttentionMask.attend`, but `cache` holds the tree and stays as it is."""
        assert cache and cache.keys is not None and cache.values is not None
        shared, nodes, bias = self._layout(scoring)
        rows, _, heads, size = q.shape
        groups = k.shape[2]
        prompts, between = nodes.shape

        def grouped(part: Tensor) -> Tensor:
            """[groups, prompts, rows, a group's heads, positions, size]"""
            return part.view(rows, prompts, self.length, groups, -1, size).permute(3, 1, 0, 4, 2, 5)

        q, k, v = (grouped(part.contiguous()).contiguous() for part in (q, k, v))
        by_prompt = groups * prompts
        by_row = groups * prompts * rows
        scores = [_products(q.view(by_row, -1, size), k.view(by_row, -1, size))]
        if between:
            keys, values = (part[:, nodes].flatten(0, 1) for part in (cache.keys, cache.values))
            scores.insert(0, _products(q.view(by_prompt, -1, size), keys))
        together = torch.cat([part.view(*q.shape[:-1], -1) for part in scores], -1)
        together = scoring(together).add_(bias)
        if shared:
            summed, on_shared = _fused(
                q.view(groups, -1, size), cache.at(slice(shared)), scoring.scale
            )
            together = torch.cat([together, on_shared.reshape(*q.shape[:-1], 1)], -1)

        weights = together.softmax(-1).to(q.dtype)
        own = weights[..., between : between + self.length].reshape(by_row, -1, self.length)
        v = v.view(by_row, -1, size)
        out = own * v if self.length == 1 else own @ v
        if between:
            out.view(by_prompt, -1, size).baddbmm_(
                weights[..., :between].flatten(2, 4).flatten(0, 1), values
            )
        if shared:
            out.view(groups, -1, size).addcmul_(summed, weights[..., -1:].flatten(1, 4))
        return out.view_as(q).permute(2, 1, 4, 0, 3, 5).reshape(rows, -1, heads, size)


def _products(q: Tensor, k: Tensor) -> Tensor:
    """In float32 or wider: 16 bits are too coarse for a score, and can overflow."""
    if q.is_cuda and q.dtype.itemsize == 2 and _is_ampere(q):
        return torch.bmm(q, k.mT, out_dtype=torch.float32)
    return widened(q) @ widened(k).mT


def _fused(q: Tensor, cache: KVCache, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of each query in [groups, queries, size]."""
    assert cache.keys is not None and cache.values is not None
    if blocked.suits(q, q.shape[1], cache.keys.shape[1]):
        return blocked.unmasked(q * scale, cache.keys, cache.values)
    ops = torch.ops.aten
    kernel = (
        ops._scaled_dot_product_flash_attention_for_cpu
        if q.is_cpu
        else ops._scaled_dot_product_flash_attention
    )
    out, sums, *_ = kernel(q[None], cache.keys[None], cache.values[None], scale=scale)
    return out[0], sums[0]
