"""Run two prompts of equal length with every head apart, and keep all that edges carry.

Nothing before their first different token differs, so only the tail from there on is kept.
Heads' tensors are [rows, heads, positions, size].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

import torch
from torch import Tensor

from judgelab.circuits.graph import ALL, SPANS
from judgelab.engine.attention import AttentionMask
from judgelab.engine.families import FAMILIES, Rotation, can_replay
from judgelab.engine.network import Network
from judgelab.errors import JudgelabError
from judgelab.judges.devices import widened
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
    rotations: list[Rotation]
    mask: AttentionMask

    def inside(self, span: str) -> Tensor:
        """A mask over the prompt's positions."""
        return self.spans >= 0 if span == ALL else self.spans == SPANS.index(span)


def obstacle(judge: Judge) -> str:
    """Why a judge's edges cannot be followed, or "" if they can."""
    if not can_replay(judge.model):
        return f"circuits need a model of type {', '.join(FAMILIES)}, and {judge.name} is none"
    if judge.quantised:
        return f"circuits take each head's weights apart, and those of {judge.label} are packed"
    if any(edit.action != "add" or edit.site.head is not None for edit in judge.edits):
        return "circuits pass through no persistent interventions but those that add to the stream"
    return "circuits cannot pass through your hooks on the model" if judge.has_user_hooks() else ""


class Graph:
    def __init__(self, judge: Judge) -> None:
        if problem := obstacle(judge):
            raise JudgelabError(f"Use another judge: {problem}.")
        self.network, self.heads = (
            Network(judge),
            torch.arange(judge.heads, device=judge.model.device),
        )
        groups = getattr(self.network.family.config, "num_key_value_heads", judge.heads)
        self._group = self.heads // (judge.heads // groups)
        self._ids: list[int] = []
        self._cache: list[tuple[Tensor, Tensor]] = []

    def run(
        self, ids: list[int], other: list[int], spans: list[int], points: Sequence[float] = (0, 1)
    ) -> Run:
        """A row for each of the `points` on the line from one embedding (0) to the other (1).

        Where gradients are on, the run can be differentiated.
        """
        network, start = self.network, min(len(commonprefix([ids, other])), len(ids) - 1)
        marked, extra = network.persistent.marked(ids), network.answers.extra
        self._remember(ids[:start], marked[:start])
        positions = range(start, len(ids) + len(extra))
        own, theirs = (network.embed(prompt[start:] + extra, positions) for prompt in (ids, other))
        stream = torch.cat([torch.lerp(own, theirs, float(point)) for point in points]).detach()
        stream.requires_grad_(torch.is_grad_enabled())
        places = torch.tensor(spans + spans[-1:] * len(extra), device=stream.device)
        return self._forward(stream, marked[start:] + extra, start, places)

    def logits(self, top: Tensor, tokens: list[int] | None) -> Tensor:
        return self.network.logits(top, tokens).cpu().double()

    def pattern(self, layer: int, q: Tensor, k: Tensor, mask: AttentionMask) -> Tensor:
        """In float32 or wider, since the products of Qwen2 overflow float16."""
        scoring = self.network.blocks[layer].scoring
        return mask.weights(widened(q) @ widened(k).mT, scoring).to(q.dtype)

    def own_heads(
        self, run: Run, layer: int, streams: Sequence[Tensor], heads: Tensor
    ) -> list[Tensor]:
        """q, k and v as in `Layer`, for `heads` that each read streams of their own.

        There is one for all three inputs, or one for each.
        """
        normed = [self.network.blocks[layer].norm(stream.to(run.top.dtype)) for stream in streams]
        q, k, v = (
            torch.einsum("rhtd,hsd->rhts", normed[n % len(normed)], weight) + bias
            for n, (weight, bias) in enumerate(self._readers(layer, heads))
        )
        q, k = self._rotated(layer, q, k, run.rotations[layer])
        old, before = run.layers[layer], (slice(len(q)), heads, slice(run.start))
        return [q, torch.cat([old.k[before], k], 2), torch.cat([old.v[before], v], 2)]

    def own_gradients(
        self, layer: int, stream: Tensor, gradients: Sequence[Tensor], shares: Tensor
    ) -> Tensor:
        """From gradients at q, k and v to those at each one's own copy of the stream.

        The rows are summed by their `shares`, which gives [3 * heads, positions, hidden] in float32
        or wider. For a norm y = w x / s and u = x / s, a gradient g at y is at x

            (w g - u (w g . u) / hidden) / s

        and both terms are summed over the rows while they are still of a head's size.
        """
        block, parts, along = self.network.blocks[layer], [], []
        gain, factor, unit = block.norm.linearised(widened(stream))
        factor = (shares.to(factor)[:, None, None] * factor)[:, None]
        readers = zip(gradients, block.qkv, self._readers(layer, self.heads), strict=True)
        for gradient, linear, (weight, _) in readers:
            scaled = widened(gradient) * factor
            parts.append(scaled.sum(0) @ widened(weight))
            read = linear(gain * unit) - (0 if linear.bias is None else linear.bias)
            read = read.unflatten(-1, (-1, 1, block.head_size)).permute(0, 2, 3, 1, 4)
            along.append((scaled.unflatten(1, (read.shape[1], -1)) * read).sum(-1).flatten(1, 2))
        found = torch.cat(parts).mul_(gain)
        radial = torch.cat(along, 1).permute(2, 1, 0), unit.transpose(0, 1)
        found.transpose(0, 1).baddbmm_(*radial, alpha=-1 / unit.shape[-1])
        return found.sub_(found.mean(-1, keepdim=True)) if block.norm.centred else found

    def projected(self, layer: int, z: Tensor, heads: Tensor | slice) -> Tensor:
        """Each of `heads`' outputs `z` through its slice of the output projection."""
        weight = self.network.blocks[layer].out.weight.unflatten(1, (len(self.heads), -1))
        return widened(torch.einsum("rhts,dhs->rhtd", z, weight[:, heads]))

    def out_gain(self, layer: int, z: Tensor) -> Tensor | None:
        """Gemma norms the sum of all heads. Each is scaled as that sum is, so they still add up."""
        block = self.network.blocks[layer]
        if not block.out_norm:
            return None
        return block.out_norm.gain(widened(block.out(z.transpose(-3, -2).flatten(-2))))

    def writes(self, layer: int, z: Tensor, heads: slice = slice(None)) -> Tensor:
        """What each of `heads` adds to the stream, given the outputs of all."""
        written, gain = self.projected(layer, z[:, heads], heads), self.out_gain(layer, z)
        return written if gain is None else written * gain[:, None]

    def written(self, run: Run, node: str) -> Tensor:
        """What a node adds to the stream: [rows, tail, hidden]."""
        if node == EMBED:
            return widened(run.layers[0].stream)
        layer, head = place(node)
        block = run.layers[int(layer)]
        if head is None:
            return widened(block.mlp_out)
        return self.writes(int(layer), block.z, slice(head, head + 1))[:, 0]

    def _readers(self, layer: int, heads: Tensor) -> list[tuple[Tensor, Tensor | float]]:
        """For q, k and v: each head's weight [heads, size, hidden] and bias."""
        block, found = self.network.blocks[layer], []
        shape, groups = (-1, block.head_size), self._group[heads]
        for linear, rows in zip(block.qkv, (heads, groups, groups), strict=True):
            bias = 0.0 if linear.bias is None else linear.bias.view(shape)[rows, None]
            found.append((linear.weight.unflatten(0, shape)[rows], bias))
        return found

    def _rotated(self, layer: int, q: Tensor, k: Tensor, rotation: Rotation) -> list[Tensor]:
        both = self.network.rotated(layer, q.transpose(1, 2), k.transpose(1, 2), rotation)
        return [part.transpose(1, 2) for part in both]

    @torch.no_grad()
    def _remember(self, ids: list[int], marked: list[int]) -> None:
        """Hold the keys and values of `ids`, reading only what the last prefix did not have."""
        known = len(commonprefix([self._ids, marked]))
        if known < len(ids):
            stream = self.network.embed(ids[known:], range(known, len(ids)))
            run = self._forward(stream, marked[known:], known, torch.empty(0))
            self._ids, self._cache = marked, [(layer.k, layer.v) for layer in run.layers]

    def _forward(self, stream: Tensor, marked: list[int], start: int, spans: Tensor) -> Run:
        """Unlike `Network.run`, each head has its own keys and values, and its pattern is kept."""
        network, positions, layers = self.network, range(start, start + len(marked)), []
        rotations = network.rotations(stream, positions)
        mask = AttentionMask.of_tail(start, positions.stop, stream.device)
        edit, places = (
            network.persistent,
            network.persistent.places(marked, positions, stream.device),
        )
        for n, rotation in enumerate(rotations):
            q, k, v = (part.transpose(1, 2) for part in network.qkv(n, stream))
            q, k, v = projected = [q, k[:, self._group], v[:, self._group]]
            q, k = self._rotated(n, q, k, rotation)
            if start:
                before = (kept[:, :, :start].expand(len(q), -1, -1, -1) for kept in self._cache[n])
                k, v = (torch.cat(parts, 2) for parts in zip(before, (k, v), strict=True))
            pattern = self.pattern(n, q, k, mask)
            z = pattern @ v
            middle = stream + edit(n, "attn", network.attn(n, z.transpose(1, 2)), places)
            mlp_in = middle.view_as(middle)  # the MLP's own copy, for its gradient
            mlp_out = network.blocks[n].mlp(mlp_in)
            layers.append(Layer(stream, projected, q, k, v, pattern, z, mlp_in, mlp_out))
            stream = edit(n, "resid", middle + edit(n, "mlp", mlp_out, places), places)
        return Run(layers, stream[:, -network.answers.reach :], spans, start, rotations, mask)
