"""The fast engine: it computes only what an intervention can change.

Nothing before the edited position changes, nor anything below the edited layer. So the engine
keeps the keys and values of the prompt it read last, and reuses them as far as the next prompt
is the same. Prompts that it was told to expect are read together, as a tree. Variants run on the
tail alone, and each joins the batch at its own step as a copy of row 0, which has no intervention
and is the batch's baseline.

A lasting edit at the last position makes that token differ from the same one inside a longer
prompt. So it goes by ~id here, and no keys and values are shared between the two.
"""

from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.engine.answers import Answers
from judgelab.engine.architectures import Blocks
from judgelab.engine.attention import Memory, Sight, shared_prefix_attention
from judgelab.engine.interface import Measure, Reading, Variant
from judgelab.engine.lasting import Lasting
from judgelab.engine.prefixes import Prefixes
from judgelab.engine.tree import Tree, TreeReading
from judgelab.judges.interventions import PARTS, Intervention
from judgelab.judges.judge import Judge

CHUNK = 512
"""Tokens of a prompt read at once, which bounds the memory that a long one takes."""


def _step(intervention: Intervention) -> int:
    """Parts in the order they run: layer 0's heads, their projection, its MLP, then layer 1's."""
    return len(PARTS) * intervention.site.layer + PARTS.index(intervention.site.component)


def _kind(step: int) -> str:
    return PARTS[step % len(PARTS)]


class Replay:
    def __init__(self, judge: Judge, budget: int | None = None) -> None:
        """`budget` is the working memory of one batch, in bytes."""
        from transformers import AttentionInterface

        AttentionInterface.register("judgelab_replay", shared_prefix_attention)
        self.blocks = Blocks(judge.model, "judgelab_replay")
        self.answers, self.lasting = Answers(judge), Lasting(judge)
        self.budget = budget or (2**32 if judge.model.device.type == "cuda" else 2**27)
        self._memory = [Memory() for _ in self.blocks.layers]
        self._prefixes = Prefixes.of(judge)
        self._steps = len(PARTS) * len(self._memory)
        self._ids: list[int] = []
        self._reading: Reading | None = None
        self._expected: list[list[int]] = []
        self._ahead: TreeReading | None = None

    def expect(self, prompts: Sequence[list[int]]) -> None:
        self._expected = list(map(self._whole, prompts))

    def read(self, ids: list[int], start: int) -> Reading:
        return self._read(self._whole(ids), start).up_to(len(ids))

    def _whole(self, ids: list[int]) -> list[int]:
        """What is run for a prompt."""
        return [*ids[:-1], ~ids[-1] if self.lasting.at_last else ids[-1], *self.answers.extra]

    @torch.no_grad()
    def _read(self, ids: list[int], start: int) -> Reading:
        if expected := ids in self._expected:
            del self._expected[: self._expected.index(ids) + 1]
        if not (self._ahead and self._ahead.covers(ids, start)):
            self._read_tree(Tree(ids, self._expected if expected and start else ()), ids, start)
        assert self._ahead
        self._ids, self._reading = [], None  # true even if this is interrupted
        self._memory = self._ahead.memory_of(ids)
        self._ids, self._reading = list(ids), self._ahead.reading(ids, start)
        return self._reading

    @torch.no_grad()
    def decode(self, stream: Tensor) -> Tensor:
        return self._logits(stream, None)

    def _logits(self, stream: Tensor, tokens: list[int] | None) -> Tensor:
        logits = self.blocks.logits(stream, tokens)
        if tokens is None:
            logits[..., self.answers.tokens] = self.blocks.logits(stream, self.answers.tokens)
        return logits

    @torch.no_grad()
    def shifts(
        self, ids: list[int], variants: Sequence[Variant], every_token: bool = False
    ) -> Tensor:
        by_start, last, ids = defaultdict(list), len(ids) - 1, self._whole(ids)
        for index, variant in enumerate(variants):
            if variant:
                by_start[min(last, *(i.site.position or 0 for i in variant))].append(index)
        reading = self._recall(ids, min(by_start, default=last))
        shifts = torch.zeros(
            len(variants), len(reading.logits if every_token else self.answers.ids)
        )
        for start, indices in by_start.items():
            indices.sort(key=lambda index: min(map(_step, variants[index])))
            size = self._batch_size(len(ids), len(ids) - start)
            for batch in (indices[i : i + size] for i in range(0, len(indices), size)):
                tops = self._run(reading, start, [variants[index] for index in batch])
                logits = self.answers.logits(self.blocks.logits, tops, every_token)
                shifts[batch] = (logits[1:] - logits[0]).cpu()
        return shifts

    @torch.enable_grad()
    def gradients(self, ids: list[int], measure: Measure) -> Tensor:
        """Each block runs again just before its backward pass, so one block's graph is held."""
        reading, last = self._recall(self._whole(ids), 0), [len(ids) - 1]
        *streams, top = (stream[None].requires_grad_() for stream in reading.stream)
        rotations, sight = self._tail(top, 0)
        value = measure(self.answers.logits(self.blocks.logits, top[0]).cpu().double())
        (above,) = torch.autograd.grad(value, top)
        slopes = torch.empty_like(reading.outputs["head"])
        for layer, below in reversed(list(enumerate(streams))):
            heads = self._part(len(PARTS) * layer, below, below, rotations, sight, remember=False)
            fetched = self.blocks.attn(layer, self.lasting(layer, "head", heads, last))
            middle = below + self.lasting(layer, "attn", fetched, last)
            out = middle + self.lasting(layer, "mlp", self.blocks.mlp(layer, middle), last)
            above, slope = torch.autograd.grad(out, [below, heads], above)
            slopes[layer] = slope[0]
        return slopes[:, : len(ids)]

    def _recall(self, ids: list[int], start: int) -> Reading:
        """The last reading, if it covers the prompt from `start` on, and else a new one."""
        if self._reading is None or ids != self._ids or self._reading.start > start:
            return self._read(ids, start)
        return self._reading

    def _batch_size(self, length: int, tail: int) -> int:
        config = self.blocks.config
        floats = 3 * config.num_attention_heads * length + 4 * config.intermediate_size
        return max(1, self.budget // (4 * floats * tail))

    def _part(
        self, step: int, stream: Tensor, last: Tensor, rotations: list, sight: Sight, remember: bool
    ) -> Tensor:
        """One step's output. `last` is that of the step before."""
        layer, part = divmod(step, len(PARTS))
        if PARTS[part] == "head":
            named = {"memory": self._memory[layer], "sight": sight, "remember": remember}
            return self.blocks.heads(layer, stream, rotations[layer], **named)
        if PARTS[part] == "attn":
            return self.blocks.attn(layer, last)
        if layer in self.lasting.silent:
            return torch.zeros_like(stream)
        return self.blocks.mlp(layer, stream)

    def _read_tree(self, tree: Tree, ids: list[int], start: int) -> None:
        """Read a tree whose first prompt is `ids`. The others are likely wanted from as far on."""
        reach = self.answers.reach
        ends = [path[-reach:] for path in tree.paths.values()]
        tails = range(min(start, tree.trunk), len(tree.tokens))
        kept = sorted(set(() if start == len(ids) - reach else tails).union(*ends))
        known = min(kept[0], len(commonprefix([self._ids, ids])))
        self._ids, self._reading, self._ahead = ids[:known], None, None
        if self._prefixes:
            known = self._prefixes.load(ids[: kept[0]], known, self._memory)
        nodes = range(known, len(tree.tokens))
        chunks = [
            self._extend(tree, nodes[i : i + CHUNK], kept) for i in range(0, len(nodes), CHUNK)
        ]
        *outputs, stream = (torch.cat(parts, 1) for parts in zip(*chunks, strict=True))
        rows = {node: row for row, node in enumerate(kept)}
        tops = stream[-1][torch.tensor([[rows[node] for node in end] for end in ends])]
        decoded = self.answers.logits(self._logits, tops, every_token=True)
        logits = {end[-1]: row for end, row in zip(ends, decoded, strict=True)}
        self._ahead = TreeReading(tree, rows, outputs, stream, logits, self._memory)
        if self._prefixes and kept[0] > known:
            self._prefixes.save(ids, known, self._memory)

    def _extend(self, tree: Tree, nodes: range, kept: list[int]) -> list[Tensor]:
        """Run more of a tree. Gives the outputs of each of `PARTS`, then the streams, at `kept`."""
        tokens = tree.tokens[nodes.start : nodes.stop]
        stream = out = self.blocks.embed([max(token, ~token) for token in tokens])
        last = [place for place, token in enumerate(tokens) if token < 0]
        rotations = self.blocks.rotations(stream, tree.positions[nodes.start : nodes.stop])
        sight = self._sight(tree.distances(nodes).to(stream.device))
        places = [node - nodes.start for node in kept if node in nodes]
        keep = torch.tensor(places, dtype=torch.long, device=stream.device)
        outputs, streams = [], [stream[:, keep]]
        for step in range(self._steps):
            if step == self._steps - 2:  # no later token sees what the top block writes
                stream, out, keep = stream[:, keep], out[:, keep], torch.arange(len(keep)).to(keep)
                last = [places.index(place) for place in last]
            out = self._part(step, stream, out, rotations, sight, remember=True)
            outputs.append(out.index_select(1, keep))
            out = self.lasting(step // len(PARTS), _kind(step), out, last)
            if _kind(step) != "head":
                stream = stream + out
            if _kind(step) == "mlp":
                written, stream = self._leaving(step // len(PARTS), stream, nodes.stop)
                streams.append(written.index_select(1, keep))
        by_part = [outputs[first :: len(PARTS)] for first in range(len(PARTS))]
        return [torch.cat(layers) for layers in (*by_part, streams)]

    def _sight(self, distances: Tensor) -> Sight:
        """For `Faulty`, which hides some keys."""
        return Sight(distances)

    def _leaving(self, layer: int, stream: Tensor, stop: int) -> tuple[Tensor, Tensor]:
        """A block's output at the nodes up to `stop`, and the next one's input. For `Faulty`."""
        return stream, stream

    def _tail(self, stream: Tensor, start: int) -> tuple[list, Sight]:
        """The rotations and sight of a stream that runs from position `start` on."""
        stop = start + stream.shape[1]
        rotations = self.blocks.rotations(stream, list(range(start, stop)))
        return rotations, Sight.of_tail(start, stop, stream.device)

    def _run(self, reading: Reading, start: int, variants: list[Variant]) -> Tensor:
        """The top streams of row 0 and of each variant. Variants come in order of joining."""
        joins = [min(map(_step, variant)) for variant in variants]
        due = defaultdict(list)
        for row, variant in enumerate(variants, 1):
            for intervention in variant:
                due[_step(intervention)].append((row, intervention))
        layer = joins[0] // len(PARTS)
        stream = out = reading.stream[layer, None, start - reading.start :]
        rotations, sight = self._tail(stream, start)
        reach, tail = self.answers.reach, stream.shape[1]
        for step in range(len(PARTS) * layer, self._steps):
            if step < self._steps - 1:
                out = self._part(step, stream, out, rotations, sight, remember=False)
            else:  # the top MLP counts at the last positions alone
                out = F.pad(self.blocks.mlp(-1, stream[:, -reach:]), (0, 0, tail - reach, 0))
            if joining := joins.count(step):
                stream, out = (torch.cat([rows, *[rows[:1]] * joining]) for rows in (stream, out))
            for row, intervention in due[step]:
                place = row, *intervention.site.index(start)
                out[place] = intervention.applied_to(out[place])
            out = self.lasting(step // len(PARTS), _kind(step), out, [tail - reach])
            if _kind(step) != "head":
                stream = stream + out
        return stream[:, -reach:]
