"""Pack prompts into one sequence, so that what they share is computed once."""

from collections.abc import Iterable
from typing import Any

import torch


class Pack:
    """A tree of prompts, flattened. Each token attends to its own ancestors alone."""

    def __init__(self, prompts: Iterable[list[int]]) -> None:
        nodes: dict[tuple[int, int], int] = {}  # (parent's index, token) -> index
        self.paths: list[list[int]] = []
        """For each prompt, where its tokens lie."""
        for ids in prompts:
            path = [-1]
            for token in ids:
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            self.paths.append(path[1:])
        mask = torch.eye(len(nodes), dtype=torch.bool)
        for (parent, _), index in nodes.items():
            if parent >= 0:
                mask[index] |= mask[parent]
        self.ids = torch.tensor([[token for _, token in nodes]])
        self.positions, self.mask = mask.sum(1)[None] - 1, mask[None, None]


def tree_attention(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, **named: Any
) -> tuple[torch.Tensor, None]:
    """Attention over one pack, in blocks of queries that skip the keys after them.

    On a CPU this trains faster than PyTorch's fused kernel does under a mask.
    """
    blocks, start = [], 0
    for block in (q[0] * named["scaling"]).unflatten(0, (k.shape[1], -1)).split(128, dim=2):
        shape, end = block.shape[1:3], start + block.shape[2]
        scores = (block.flatten(1, 2) @ k[0, :, :end].mT).unflatten(1, shape)
        weights = (scores + mask[0, 0, start:end, :end]).softmax(-1)
        blocks.append((weights.flatten(1, 2) @ v[0, :, :end]).unflatten(1, shape))
        start = end
    return torch.cat(blocks, dim=2).flatten(0, 1).transpose(0, 1)[None], None
