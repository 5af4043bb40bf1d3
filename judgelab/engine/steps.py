"""A forward pass as steps: layer 0's heads, their projection, its MLP, then layer 1's."""

import torch
from torch import Tensor

from judgelab.engine.answers import Answers
from judgelab.engine.attention import Memory, Sight, Tails
from judgelab.engine.families import Blocks
from judgelab.engine.lasting import Lasting, Places
from judgelab.judges.interventions import PARTS, Intervention
from judgelab.judges.judge import Judge


def step_of(intervention: Intervention) -> int:
    return len(PARTS) * intervention.site.layer + PARTS.index(intervention.site.component)


class Steps:
    def __init__(self, judge: Judge) -> None:
        self.blocks, self.answers, self.lasting = (
            Blocks(judge.model),
            Answers(judge),
            Lasting(judge),
        )
        self.count = len(PARTS) * judge.layers

    def output(
        self,
        step: int,
        stream: Tensor,
        last: Tensor,
        rotations: list,
        sight: Sight | Tails,
        memory: Memory | None,
    ) -> Tensor:
        """One step's output. `last` is that of the step before."""
        layer, part = divmod(step, len(PARTS))
        if PARTS[part] == "head":
            q, k, v = self.blocks.projected(layer, stream, rotations[layer])
            return sight.attend(
                q, k, v, self.blocks.scale(layer), self.blocks.window(layer), memory
            )
        if PARTS[part] == "attn":
            return self.blocks.attn(layer, last)
        if layer in self.lasting.silent:
            return torch.zeros_like(stream)
        return self.blocks.mlp(layer, stream)

    def added(self, step: int, stream: Tensor, out: Tensor, ends: Places) -> tuple[Tensor, Tensor]:
        """The stream after a step, and its output after lasting edits. Prompts stop at `ends`."""
        layer, part = divmod(step, len(PARTS))
        out = self.lasting(layer, PARTS[part], out, ends)
        return stream if PARTS[part] == "head" else stream + out, out
