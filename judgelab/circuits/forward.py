"""Run a batch of pairs with every head apart, and keep all that edges carry.

The two prompts of a pair are of equal length, and all pairs end in the same column. Nothing before
a pair's first difference differs, so only the tail from the batch's earliest one on is kept. A row
is a point on the way from each pair's one prompt to its other. Streams are [rows, tokens, hidden],
with the pairs' tails side by side, and heads' tensors are [rows, heads, pairs, positions, size].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from math import inf
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from judgelab.circuits.graph import ALL, SPANS
from judgelab.engine.attention import AttentionMask, KVCache
from judgelab.engine.families import FAMILIES, Rotation, can_replay
from judgelab.engine.network import Context, Network
from judgelab.engine.persistent import Places, unmarked
from judgelab.engine.products import each_product
from judgelab.engine.tree import Tree
from judgelab.errors import JudgelabError
from judgelab.judges.cards import is_spread
from judgelab.judges.devices import to_device, widened
from judgelab.judges.interventions import EMBED, place
from judgelab.judges.judge import Judge


@dataclass(frozen=True)
class Layer:
    """One block's tensors. Keys and values cover the whole prompt, and all else the tail."""

    stream: Tensor
    projected: list[Tensor]
    """q, k and v, before any norm or rotation: [rows, heads, tokens, size]."""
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
    """What the logits read: [rows, pairs, positions, hidden]. A "10" can make it two positions."""
    spans: Tensor
    """For each pair and column, its place in `SPANS`."""
    start: int
    """The tails' first column."""
    differs: Tensor
    """For each pair and column of the tail, whether it lies at or after the first difference."""
    rotations: list[Rotation]
    mask: AttentionMask

    @property
    def tails(self) -> Tensor:
        """The span of each token of a stream."""
        return self.spans[:, self.start :].flatten()

    def inside(self, span: str) -> Tensor:
        """A mask over the first pair's columns."""
        return self.spans[0] >= 0 if span == ALL else self.spans[0] == SPANS.index(span)

    def by_pair(self, heads: Tensor) -> Tensor:
        """From [rows, heads, tokens, size]."""
        return heads.unflatten(2, self.differs.shape)

    def of_pair(self, n: int) -> Run:
        pair = slice(n, n + 1)
        tail = self.differs.shape[1]
        tokens = slice(n * tail, (n + 1) * tail)

        def own(values: Tensor) -> Any:
            return values[:, :, pair] if values.ndim == 5 else values[:, tokens]

        names = [field.name for field in fields(Layer) if field.name != "projected"]
        layers = [
            replace(each, **{x: own(getattr(each, x)) for x in names}) for each in self.layers
        ]
        rotations = [each and (own(each[0]), own(each[1])) for each in self.rotations]
        rest = self.spans[pair], self.start, self.differs[pair], rotations
        return Run(layers, self.top[:, pair], *rest, AttentionMask(self.mask.distances[pair]))


Sides = tuple[list[int], list[int], list[int]]
"""A pair's one prompt, its other, and each position's place in `SPANS`."""


def obstacle(judge: Judge) -> str:
    """Why a judge's edges cannot be followed, or "" if they can."""
    if not can_replay(judge.model):
        return f"circuits need a model of type {', '.join(FAMILIES)}, and {judge.name} is none"
    if is_spread(judge.model):
        return f"circuits need all weights on one device, and {judge.name} is on several"
    if judge.quantised:
        return f"circuits take each head's weights apart, and those of {judge.label} are packed"
    if any(edit.action != "add" or edit.site.head is not None for edit in judge.edits):
        return "circuits pass through no persistent interventions but those that add to the stream"
    return "circuits cannot pass through your hooks on the model" if judge.has_user_hooks() else ""


def _by_head(values: Tensor, weights: Tensor) -> Tensor:
    """[rows, heads, tokens, size] through each head's own matrix."""
    out = each_product(values.movedim(0, 2).flatten(1, 2), weights)
    return out.unflatten(1, (-1, len(values))).movedim(2, 0)


class Graph:
    def __init__(self, judge: Judge) -> None:
        if problem := obstacle(judge):
            raise JudgelabError(f"Use another judge: {problem}.")
        self.network = Network(judge)
        self.heads = torch.arange(judge.heads, device=judge.model.device)
        groups = getattr(self.network.family.config, "num_key_value_heads", judge.heads)
        self._group = self.heads // (judge.heads // groups)
        self._shared = groups < judge.heads
        self._last: tuple[Tree, list[KVCache]] | None = None

    def run(self, pairs: Sequence[Sides], points: Sequence[float] = (0, 1)) -> Run:
        """A row for each of the `points` on the line from one embedding (0) to the other (1).

        Where gradients are on, the run can be differentiated.
        """
        network = self.network
        extra = self.network.answers.extra
        device = self.heads.device
        width = max(len(ids) for ids, *_ in pairs) + len(extra)
        pads = np.array([width - len(ids) - len(extra) for ids, *_ in pairs])
        firsts = pads + [min(len(commonprefix([a, b])), len(a) - 1) for a, b, _ in pairs]
        start = int(firsts.min())
        columns = np.arange(width)

        def padded(rows: list[list[int]]) -> np.ndarray:
            return np.array([[0] * (width - len(row)) + row for row in rows])

        marked = [network.persistent.marked(ids) + extra for ids, *_ in pairs]
        before = self._before(
            [ids[: max(0, start - pad)] for ids, pad in zip(marked, pads, strict=True)], start
        )
        places = (columns[start:] - pads[:, None]).ravel()
        positions = places.clip(min=0).tolist()
        own, theirs = (
            network.embed(
                padded([pair[side] + extra for pair in pairs])[:, start:].ravel().tolist(),
                positions,
            )
            for side in (0, 1)
        )
        stream = torch.cat([torch.lerp(own, theirs, float(point)) for point in points]).detach()
        stream.requires_grad_(torch.is_grad_enabled())
        distances = columns[start:, None] - columns  # padding sees itself, and no one else does
        distances = np.where((columns >= pads[:, None, None]) | (distances == 0), distances, -1)
        run = Run(
            [],
            stream,
            to_device(padded([spans + spans[-1:] * len(extra) for *_, spans in pairs]), device),
            start,
            to_device(columns[start:] >= firsts[:, None], device),
            network.rotations(stream, positions),
            AttentionMask(to_device(distances, device)),
        )
        tokens = padded(marked)[:, start:].ravel().tolist()
        return self._forward(
            run, before, network.persistent.places(tokens, places.tolist(), device)
        )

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
            _by_head(normed[n % len(normed)], weight) + bias
            for n, (weight, bias) in enumerate(self._readers(layer, heads))
        )
        q, k, v = map(run.by_pair, [*self._rotated(layer, q, k, run.rotations[layer]), v])
        old = run.layers[layer]
        before = (slice(len(q)), heads, slice(None), slice(run.start))
        return [q, torch.cat([old.k[before], k], 3), torch.cat([old.v[before], v], 3)]

    def own_gradients(
        self, layer: int, at: Layer, gradients: Sequence[Tensor], shares: Tensor, found: Tensor
    ) -> None:
        """From gradients at q, k and v to those at each one's own copy of the stream.

        The rows are summed by their `shares` [rows, tokens], into `found`:
        [tokens, 3 * heads, hidden], in float32 or wider. For a norm y = w x / s and u = x / s, a
        gradient g at y is at x

            (w g - u (w g . u) / hidden) / s

        and both terms are summed over the rows while they are still of a head's size.
        """
        block = self.network.blocks[layer]
        along = []
        gain, factor, unit = block.norm.linearised(widened(at.stream))
        factor = (shares.to(factor)[:, :, None] * factor)[:, None]
        readers = self._readers(layer, slice(None))
        parts = zip(gradients, at.projected, readers, found.chunk(len(gradients), 1), strict=True)
        for gradient, projected, (weight, bias), out in parts:
            scaled = widened(gradient) * factor
            weight = widened(weight)
            out.copy_(each_product(scaled.sum(0), (weight * gain).contiguous().mT).transpose(0, 1))
            if block.norm.centred:
                bias = bias + (weight @ widened(block.norm.module.bias))[:, None]
            along.append((scaled * (projected - bias)).sum(-1))
        radial = torch.cat(along, 1).permute(2, 1, 0), unit.transpose(0, 1)
        found.baddbmm_(*radial, alpha=-1 / unit.shape[-1])
        if block.norm.centred:
            found.sub_(found.mean(-1, keepdim=True))

    def projected(self, layer: int, z: Tensor, heads: Tensor | slice) -> Tensor:
        """Each of `heads`' outputs `z` through its slice of the output projection."""
        weight = self.network.blocks[layer].out.weight.unflatten(1, (len(self.heads), -1))
        return widened(_by_head(z.flatten(2, 3), weight.transpose(0, 1)[heads].contiguous()))

    def out_gain(self, layer: int, z: Tensor) -> Tensor | None:
        """Gemma norms the sum of all heads. Each is scaled as that sum is, so they still add up."""
        block = self.network.blocks[layer]
        if not block.out_norm:
            return None
        return block.out_norm.gain(
            widened(block.out(z.flatten(-3, -2).transpose(-3, -2).flatten(-2)))
        )

    def writes(self, layer: int, z: Tensor, heads: slice = slice(None)) -> Tensor:
        """What each of `heads` adds to the stream, given the outputs of all."""
        written = self.projected(layer, z[:, heads], heads)
        gain = self.out_gain(layer, z)
        return written if gain is None else written * gain[:, None]

    def changes(self, layer: int, z: Tensor) -> Tensor:
        """What each head adds in row 1, minus in row 0: [heads, tokens, hidden]."""
        if self.network.blocks[layer].out_norm:
            return self.writes(layer, z[:2]).diff(dim=0)[0]
        return self.projected(layer, z[:2].diff(dim=0), slice(None))[0]

    def written(self, run: Run, node: str) -> Tensor:
        """What a node adds to the stream: [rows, tokens, hidden]."""
        if node == EMBED:
            return widened(run.layers[0].stream)
        layer, head = place(node)
        block = run.layers[int(layer)]
        if head is None:
            return widened(block.mlp_out)
        return self.writes(int(layer), block.z, slice(head, head + 1))[:, 0]

    def _readers(self, layer: int, heads: Tensor | slice) -> list[tuple[Tensor, Tensor | float]]:
        """For q, k and v: each head's weight [heads, size, hidden] and bias."""
        block = self.network.blocks[layer]
        found = []
        shape = (-1, block.head_size)
        groups = self._group[heads] if self._shared else heads
        for linear, rows in zip(block.qkv, (heads, groups, groups), strict=True):
            bias = 0.0 if linear.bias is None else linear.bias.view(shape)[rows, None]
            found.append((linear.weight.unflatten(0, shape)[rows], bias))
        return found

    def _rotated(self, layer: int, q: Tensor, k: Tensor, rotation: Rotation) -> list[Tensor]:
        both = self.network.rotated(layer, q.transpose(1, 2), k.transpose(1, 2), rotation)
        return [part.transpose(1, 2) for part in both]

    @torch.no_grad()
    def _before(self, prefixes: list[list[int]], width: int) -> list[list[Tensor]]:
        """Each layer's keys and values before the tails. What the pairs share is read once."""
        if not (longest := max(prefixes, key=len)):
            return [[] for _ in self.network.blocks]
        network = self.network
        device = self.heads.device
        tree = Tree(longest, prefixes, inf)
        known = 0
        caches = [KVCache() for _ in network.blocks]
        if self._last:  # as far as the last batch began alike, such as with the same article
            old, kept = self._last
            known = len(commonprefix([longest, list(next(iter(old.paths)))]))
            caches = [cache.at(slice(known)) for cache in kept] if known else caches
        if nodes := range(known, len(tree.tokens)):
            tokens = tree.tokens[known:]
            positions = tree.positions[known:]
            stream = network.embed(unmarked(tokens), positions)
            context = Context(
                network.rotations(stream, positions),
                tree.mask(nodes, device),
                network.persistent.places(tokens, positions, device),
                caches,
                to_device([], device),
            )
            network.run(stream, context, range(len(caches)), lambda _, *both: both)
        self._last = tree, caches
        paths = [[0] * (width - len(ids)) + tree.paths[tuple(ids)] for ids in prefixes]
        cells = self._group[:, None, None], to_device(paths, device)
        return [[part[cells] for part in (c.keys, c.values) if part is not None] for c in caches]

    def _forward(self, run: Run, before: list[list[Tensor]], places: Places) -> Run:
        """Unlike `Network.run`, each head has its own keys and values, and its pattern is kept.

        It takes a run of no layers, whose `top` is the embedding.
        """
        network = self.network
        edit = self.network.persistent
        stream = run.top
        layers = []
        for n, (rotation, earlier) in enumerate(zip(run.rotations, before, strict=True)):
            q, k, v = (part.transpose(1, 2) for part in network.qkv(n, stream))
            if (copies := len(self.heads) // k.shape[1]) > 1:
                k, v = (
                    part.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2)
                    for part in (k, v)
                )
            projected = [q, k, v]
            q, k, v = map(run.by_pair, [*self._rotated(n, q, k, rotation), v])
            if earlier:
                k, v = (
                    torch.cat([old.expand(len(q), *old.shape), new], 3)
                    for old, new in zip(earlier, (k, v), strict=True)
                )
            pattern = self.pattern(n, q, k, run.mask)
            z = pattern @ v
            middle = stream + edit(
                n, "attn", network.attn(n, z.flatten(2, 3).transpose(1, 2)), places
            )
            mlp_in = middle.view_as(middle)  # the MLP's own copy, for its gradient
            mlp_out = network.blocks[n].mlp(mlp_in)
            layers.append(Layer(stream, projected, q, k, v, pattern, z, mlp_in, mlp_out))
            stream = edit(n, "resid", middle + edit(n, "mlp", mlp_out, places), places)
        top = stream.unflatten(1, run.differs.shape)[:, :, -network.answers.reach :]
        return replace(run, layers=layers, top=top)
