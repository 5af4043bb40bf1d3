"""Attention for prompts that are read as one sequence, and the keys and values that it leaves."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which is compiled anew for every length of prompt."""


@dataclass
class Memory:
    """One layer's keys and values: [groups, tokens, head size]."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def at(self, tokens: Tensor | slice) -> "Memory":
        assert self.keys is not None and self.values is not None
        return Memory(self.keys[:, tokens], self.values[:, tokens])


class Sight:
    """Which keys each query may attend to, given how many positions back each one lies.

    The first `straight` queries are a prompt's first tokens, and need no mask.
    """

    def __init__(self, distances: Tensor, straight: int = 0) -> None:
        self.distances, self.straight = distances, straight
        self._masks: dict[int | None, Tensor] = {}
        self._biases: dict[int | None, Tensor] = {}

    @classmethod
    def of_tail(cls, start: int, stop: int, device: torch.device) -> "Sight":
        positions = torch.arange(stop, dtype=torch.int32, device=device)
        return cls(positions[start:, None] - positions, 0 if start else stop)

    def mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            near = self.distances < (window or self.distances.shape[1])
            self._masks[window] = near & (self.distances >= 0)
        return self._masks[window]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        memory: Memory | None,
    ) -> Tensor:
        """From and to [rows, positions, heads, head size]; `k` and `v` have one head per group.

        With a `memory`, there is one row. It follows the first tokens there, and takes the place
        of the others.
        """
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        tail, length = self.distances.shape
        if memory:
            if tail < length:
                assert memory.keys is not None and memory.values is not None
                k = torch.cat([memory.keys[None, :, : length - tail], k], 2)
                v = torch.cat([memory.values[None, :, : length - tail], v], 2)
            memory.keys, memory.values = k[0], v[0]
        if not q.is_cpu:  # a GPU's kernel for masks takes no groups
            k, v = (
                part[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2)
                for part in (k, v)
            )
        cut = 0 if window and window < length else self.straight
        if cut < tail and window not in self._biases:
            self._biases[window] = q.new_zeros(tail - cut, length).where(
                self.mask(window)[cut:], -torch.inf
            )
        attend = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=q.is_cpu)
        with sdpa_kernel(_KERNELS):
            parts = (
                [attend(q[:, :, :cut], k[:, :, :cut], v[:, :, :cut], is_causal=True)] if cut else []
            )
            parts += [attend(q[:, :, cut:], k, v, self._biases[window])] if cut < tail else []
        return torch.cat([part.transpose(1, 2) for part in parts], 1)
