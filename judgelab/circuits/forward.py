"""Run two prompts of equal length with every head apart, and keep all that edges carry.

Nothing before their first different token differs, so only the tail from there on is kept.
"""

from __future__ import annotations

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from judgelab.circuits.graph import SPANS
from judgelab.engine.answers import Answers
from judgelab.engine.attention import Sight
from judgelab.engine.families import HeadBlocks, can_replay
from judgelab.engine.lasting import Lasting
from judgelab.engine.tensors import widened
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import EMBED, place
from judgelab.judges.judge import Judge


@dataclass(frozen=True)
class Layer:
    """One block's tensors. Keys and values cover the whole prompt, and all else the tail."""

    stream: Tensor
    projected: list[Tensor]
    """q, k and v, before any norm or rotation."""
    q: Tensor
    k: Tensor
    v: Tensor
    pattern: Tensor
    z: Tensor
    mlp_in: Tensor
    mlp_out: Tensor


@dataclass(frozen=True)
class Run:
    """Row 0 is the one prompt, and row 1 the other."""

    layers: list[Layer]
    top: Tensor
    """The stream that the logits read: [rows, positions, hidden]. A "10" can make it two."""
    spans: Tensor
    """For each position of the prompt, its place in `SPANS`."""
    start: int
    rotations: list[Any]
    sight: Sight

    def inside(self, span: str) -> Tensor:
        """A mask over the prompt's positions."""
        return self.spans == SPANS.index(span)


def obstacle(judge: Judge) -> str:
    """Why a judge's edges cannot be followed, or "" if they can."""
    if not can_replay(judge.model):
        return f"circuits need a Llama, Mistral, Qwen2, Qwen3 or Gemma-3, and {judge.name} is none"
    if any(edit.action != "add" or edit.site.head is not None for edit in judge.edits):
        return "circuits pass through no lasting edits but those that add to the stream"
    return "circuits cannot pass through your hooks on the model" * judge.has_user_hooks()


class Graph:
    def __init__(self, judge: Judge) -> None:
        if problem := obstacle(judge):
            raise JudgelabError(f"Use another judge: {problem}.")
        self.blocks, self.answers = HeadBlocks(judge.model), Answers(judge)
        self._lasting = Lasting(judge)
        self._ids: list[int] = []
        self._memory: list[tuple[Tensor, Tensor]] = []

    def run(self, ids: list[int], other: list[int], spans: list[int], distance: float = 1) -> Run:
        """A `distance` below 1 moves the embedding of `other` toward that of `ids`.

        Where gradients are on, the run can be differentiated.
        """
        start = min(len(commonprefix([ids, other])), len(ids) - 1)
        self._remember(ids[:start])
        extra, last = self.answers.extra, [len(ids) - 1 - start]
        own, theirs = (self.blocks.embed(prompt[start:] + extra) for prompt in (ids, other))
        stream = torch.cat([own, torch.lerp(own, theirs, distance)]).detach()
        stream.requires_grad_(torch.is_grad_enabled())
        places = torch.tensor(spans + spans[-1:] * len(extra), device=stream.device)
        return self._forward(stream, start, places, last)

    def logits(self, top: Tensor) -> Tensor:
        """Those of the rating tokens."""
        return self.answers.logits(self.blocks.logits, top).cpu().double()

    def pattern(self, layer: int, q: Tensor, k: Tensor, sight: Sight) -> Tensor:
        """In float32 or wider, since the products of Qwen2 overflow float16."""
        return self.blocks.softmax(layer, widened(q) @ widened(k).mT, sight).to(q.dtype)

    def own_heads(self, run: Run, layer: int, streams: Tensor, heads: Tensor) -> list[Tensor]:
        """q, k and v as in `Layer`, for `heads` that each read a stream of their own."""
        q, k, v = self.blocks.own_qkv(layer, streams.to(run.top.dtype), heads)
        q, k = self.blocks.turned(layer, q, k, run.rotations[layer])
        old, before = run.layers[layer], (slice(len(q)), heads, slice(run.start))
        return [q, torch.cat([old.k[before], k], 2), torch.cat([old.v[before], v], 2)]

    def written(self, run: Run, node: str) -> Tensor:
        """What a node adds to the stream: [rows, tail, hidden]."""
        if node == EMBED:
            return widened(run.layers[0].stream)
        layer, head = place(node)
        block = run.layers[int(layer)]
        if head is None:
            return widened(block.mlp_out)
        return self.blocks.writes(int(layer), block.z, self.blocks.every[[head]])[:, 0]

    @torch.no_grad()
    def _remember(self, ids: list[int]) -> None:
        """Hold the keys and values of `ids`, reading only what the last prefix did not have."""
        known = len(commonprefix([self._ids, ids]))
        if known < len(ids):
            run = self._forward(self.blocks.embed(ids[known:]), known, torch.empty(0), [])
            self._ids, self._memory = ids, [(layer.k, layer.v) for layer in run.layers]

    def _forward(self, stream: Tensor, start: int, spans: Tensor, last: list[int]) -> Run:
        stop, layers = start + stream.shape[1], []
        rotations = self.blocks.rotations(stream, list(range(start, stop)))
        sight = Sight.of_tail(start, stop, stream.device)
        for n, rotation in enumerate(rotations):
            q, k, v = projected = self.blocks.qkv(n, stream)
            q, k = self.blocks.turned(n, q, k, rotation)
            if start:
                before = (kept[:, :, :start].expand(len(q), -1, -1, -1) for kept in self._memory[n])
                k, v = (torch.cat(parts, 2) for parts in zip(before, (k, v), strict=True))
            pattern = self.pattern(n, q, k, sight)
            z = pattern @ v
            middle = stream + self._lasting(n, "attn", self.blocks.attn(n, z.transpose(1, 2)), last)
            mlp_in = middle.view_as(middle)  # the MLP's own copy, for its gradient
            mlp_out = self.blocks.mlp(n, mlp_in)
            layers.append(Layer(stream, projected, q, k, v, pattern, z, mlp_in, mlp_out))
            stream = middle + self._lasting(n, "mlp", mlp_out, last)
        return Run(layers, stream[:, -self.answers.reach :], spans, start, rotations, sight)
