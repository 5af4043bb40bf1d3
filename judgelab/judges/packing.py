"""Pack a lesson's prompts into one sequence, so that what they share is computed once."""

from dataclasses import dataclass
from typing import Any

import torch

from judgelab.corpus.lessons import Lesson
from judgelab.judges.prompts import Prompter


@dataclass(frozen=True)
class Pack:
    """A tree of prompts, flattened. Each token attends to its own ancestors alone."""

    ids: torch.Tensor
    positions: torch.Tensor
    mask: torch.Tensor
    ends: list[int]
    """Where each example's rating is read."""
    wrong: dict[int, bool]
    """For summary tokens: whether the token is part of an error."""
    next_token: dict[int, int]
    """Inside good summaries: the token that follows."""


def pack(lesson: Lesson, prompter: Prompter) -> Pack:
    nodes: dict[tuple[int, int], int] = {}  # (parent's index, token) -> index
    wrong: dict[int, bool] = {}
    ends, next_token = [], {}
    for example in lesson.examples:
        prompt = prompter.build(lesson.document, example.summary, example.criterion)
        path = [-1]
        for token in prompt.ids:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        path = path[1:]
        ends.append(path[-1])
        summary = prompt.tokens_in(0, len(example.summary))
        errors = {i for span in example.errors for i in prompt.tokens_in(*span)}
        for i in summary:
            # The tokens just after an error may be the first to reveal it: they get no label.
            labelled = i in errors or (example.rating == 5 or bool(errors))
            if labelled and (i in errors or not errors & {i - 1, i - 2, i - 3}):
                wrong.setdefault(path[i], i in errors)
            if example.rating == 5 and example.parent is None:
                next_token[path[i - 1]] = prompt.ids[i]

    mask = torch.eye(len(nodes), dtype=torch.bool)
    for (parent, _), index in nodes.items():
        if parent >= 0:
            mask[index] |= mask[parent]
    ids = torch.tensor([token for _, token in nodes])
    return Pack(ids[None], mask.sum(1)[None] - 1, mask[None, None], ends, wrong, next_token)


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
