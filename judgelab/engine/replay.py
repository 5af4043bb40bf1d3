"""The fast engine: it computes only what an intervention can change.

Nothing before the edited position changes, nor anything below the edited layer. So the engine
keeps the keys and values of the prompt it read last, and reuses them as far as the next prompt
is the same. Variants run on the tail alone, and each joins the batch at its own half-block as a
copy of row 0, which has no intervention and is the batch's baseline.
"""

from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix

import torch
from torch import Tensor

from judgelab.engine.architectures import Blocks
from judgelab.engine.attention import Memory, shared_prefix_attention
from judgelab.engine.interface import COMPONENTS, Intervention, Reading, Variant
from judgelab.judges.judge import Judge

CHUNK = 512
"""Tokens of a prompt read at once, which bounds the memory that a long one takes."""


def _step(intervention: Intervention) -> int:
    """Half-blocks in the order they run: layer 0's attention, its MLP, layer 1's attention..."""
    return 2 * intervention.site.layer + COMPONENTS.index(intervention.site.component)


class Replay:
    def __init__(self, judge: Judge, budget: int | None = None) -> None:
        """`budget` is the working memory of one batch, in bytes."""
        from transformers import AttentionInterface

        AttentionInterface.register("judgelab_replay", shared_prefix_attention)
        self.blocks = Blocks(judge.model, "judgelab_replay")
        self.answers = judge.rating_ids
        self.budget = budget or (2**32 if judge.model.device.type == "cuda" else 2**27)
        self._memory = [Memory() for _ in self.blocks.layers]
        self._ids: list[int] = []
        self._reading: Reading | None = None

    @torch.no_grad()
    def read(self, ids: list[int], start: int) -> Reading:
        known = min(start, len(commonprefix([self._ids, ids])))
        self._ids, self._reading = ids[:known], None  # true even if this read is interrupted
        chunks = [
            self._extend(ids[first : first + CHUNK], first, skip=max(0, start - first))
            for first in range(known, len(ids), CHUNK)
        ]
        added, stream = (torch.cat(parts, 1) for parts in zip(*chunks, strict=True))
        by_component = {name: added[i::2] for i, name in enumerate(COMPONENTS)}
        self._reading = Reading(start, by_component, stream, self.decode(stream[-1, -1]))
        self._ids = list(ids)
        return self._reading

    @torch.no_grad()
    def decode(self, stream: Tensor) -> Tensor:
        logits = self.blocks.logits(stream)
        logits[..., self.answers] = self.blocks.logits(stream, self.answers)
        return logits

    @torch.no_grad()
    def shifts(self, ids: list[int], variants: Sequence[Variant]) -> Tensor:
        shifts = torch.zeros(len(variants), len(self.answers))
        by_start = defaultdict(list)
        for index, variant in enumerate(variants):
            if variant:
                by_start[min(i.site.position for i in variant)].append(index)
        reading, earliest = self._reading, min(by_start, default=len(ids) - 1)
        if reading is None or ids != self._ids or reading.start > earliest:
            reading = self.read(ids, earliest)
        for start, indices in by_start.items():
            indices.sort(key=lambda index: min(map(_step, variants[index])))
            size = self._batch_size(len(ids), len(ids) - start)
            for batch in (indices[i : i + size] for i in range(0, len(indices), size)):
                logits = self._run(reading, start, [variants[index] for index in batch])
                shifts[batch] = (logits[1:] - logits[0]).cpu()
        return shifts

    def _batch_size(self, length: int, tail: int) -> int:
        config = self.blocks.config
        floats = 3 * config.num_attention_heads * length + 4 * config.intermediate_size
        return max(1, self.budget // (4 * floats * tail))

    def _half_block(
        self, step: int, stream: Tensor, rotations: list, start: int, remember: bool = False
    ) -> Tensor:
        layer, is_mlp = divmod(step, 2)
        if is_mlp:
            return self.blocks.mlp(layer, stream)
        named = {"memory": self._memory[layer], "start": start, "remember": remember}
        return self.blocks.attn(layer, stream, rotations[layer], **named)

    def _extend(self, ids: list[int], start: int, skip: int) -> tuple[Tensor, Tensor]:
        """Run more tokens of the prompt.

        Gives each half-block's output and the streams, for all but the first `skip` of them.
        """
        stream = self.blocks.embed(ids)
        rotations = self.blocks.rotations(stream, start)
        outputs, streams = [], [stream[:, skip:]]
        for step in range(steps := 2 * len(self._memory)):
            if step == steps - 1:  # no later token sees what the top MLP writes
                stream, skip = stream[:, skip:], 0
            out = self._half_block(step, stream, rotations, start, remember=True)
            stream = stream + out
            outputs.append(out[:, skip:].clone())  # a view would keep the skipped tokens alive
            streams.append(stream[:, skip:].clone())
        return torch.cat(outputs), torch.cat(streams[::2])

    def _run(self, reading: Reading, start: int, variants: list[Variant]) -> Tensor:
        """The rating logits of row 0 and of each variant. Variants come in order of joining."""
        joins = [min(map(_step, variant)) for variant in variants]
        due = defaultdict(list)
        for row, variant in enumerate(variants, 1):
            for intervention in variant:
                due[_step(intervention)].append((row, intervention))
        layer = joins[0] // 2
        stream = reading.stream[layer, None, start - reading.start :]
        rotations = self.blocks.rotations(stream, start)
        for step in range(2 * layer, 2 * len(self._memory)):
            out = self._half_block(step, stream, rotations, start)
            if joining := joins.count(step):
                stream = torch.cat([stream, stream[:1].expand(joining, -1, -1)])
                out = torch.cat([out, out[:1].expand(joining, -1, -1)])
            for row, intervention in due[step]:
                place = row, intervention.site.position - start
                out[place] = intervention.applied_to(out[place])
            stream = stream + out
        return self.blocks.logits(stream[:, -1], self.answers)
