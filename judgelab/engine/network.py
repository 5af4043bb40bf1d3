"""The forward pass, as steps: layer 0's heads, their projection, its MLP, its output, and so on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.engine.answers import Answers
from judgelab.engine.attention import AttentionMask, KVCache, Tails
from judgelab.engine.families import FAMILIES, Rotation
from judgelab.engine.persistent import Persistent, Places
from judgelab.engine.products import fast_linear
from judgelab.judges.devices import to_device, widened
from judgelab.judges.interventions import PARTS, Intervention
from judgelab.judges.judge import Judge

Visit = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a step's number, the stream before it and its output, to the two with which to go on."""


def step_of(intervention: Intervention) -> int:
    return len(PARTS) * intervention.site.layer + PARTS.index(intervention.site.component)


def soft_capped(model: Any, logits: Tensor) -> Tensor:
    config = model.config  # Gemma-3's multimodal wrapper ignores its decoder's cap
    config = config if config.model_type == "gemma3" else config.get_text_config()
    cap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits


@dataclass(frozen=True)
class Context:
    """Where the tokens of a stream stand, and what they attend to."""

    rotations: list[Rotation]
    mask: AttentionMask | Tails
    places: Places
    caches: Sequence[KVCache] | None = None
    wanted: Tensor | None = None
    """The tokens whose output anyone reads. The top MLP skips the others."""


class Network:
    """A judge's model, with its persistent interventions. Streams are [rows, tokens, hidden]."""

    def __init__(self, judge: Judge) -> None:
        self.model = judge.model
        self.family = FAMILIES[self.model.config.get_text_config().model_type](self.model)
        self.blocks = [self.family.block(layer) for layer in self.family.layers()]
        self.answers = Answers(judge)
        self.persistent = Persistent(judge)
        self._final_norm = self.family.final_norm()
        self._unembed = fast_linear(self.model.lm_head)

    def embed(self, ids: Sequence[int], positions: Sequence[int]) -> Tensor:
        return self.family.embed(*(to_device([x], self.model.device) for x in (ids, positions)))

    def rotations(self, stream: Tensor, positions: Sequence[int]) -> list[Rotation]:
        return self.family.rotations(stream, to_device([positions], stream.device))

    def run(self, stream: Tensor, context: Context, layers: range, visit: Visit) -> Tensor:
        """The stream after some layers. `visit` sees every step, and may change it."""
        out = stream
        top = len(self.blocks) - 1
        for step in range(len(PARTS) * layers.start, len(PARTS) * layers.stop):
            layer = step // len(PARTS)
            part = PARTS[step % len(PARTS)]
            block = self.blocks[layer]
            if part == "head":
                q, k, v = self.qkv(layer, stream)
                q, k = self.rotated(layer, q, k, context.rotations[layer])
                cache = context.caches[layer] if context.caches else None
                out = context.mask.attend(q, k, v, block.scoring, cache)
            elif part == "attn":
                out = self.attn(layer, out)
            elif part == "resid":
                out = self.persistent(layer, part, stream, context.places)
            elif layer in self.persistent.silent:
                out = torch.zeros_like(stream)
            elif layer == top and context.wanted is not None:
                out = torch.zeros_like(stream)
                out[:, context.wanted] = block.mlp(stream[:, context.wanted])
            else:
                out = block.mlp(stream)

            stream, out = visit(step, stream, out)
            if part == "resid":
                stream = out
            else:
                out = self.persistent(layer, part, out, context.places)
                stream = stream if part == "head" else stream + out
        return stream

    def qkv(self, layer: int, stream: Tensor) -> list[Tensor]:
        """Queries, keys and values: [rows, tokens, heads or groups, head size]."""
        block = self.blocks[layer]
        normed = block.norm(stream)
        return [project(normed).unflatten(-1, (-1, block.head_size)) for project in block.qkv]

    def rotated(self, layer: int, q: Tensor, k: Tensor, rotation: Rotation) -> list[Tensor]:
        """Queries and keys as they meet: normed and rotated, where the family does that."""
        if norms := self.blocks[layer].qk_norms:
            q = norms[0](q)
            k = norms[1](k)
        if rotation is None:
            return [q, k]
        cos, sin = rotation
        return [torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin) for x in (q, k)]

    def attn(self, layer: int, heads: Tensor) -> Tensor:
        """What attention adds to the stream, given its heads' outputs."""
        block = self.blocks[layer]
        out = block.out(heads.flatten(-2))
        return block.out_norm(out) if block.out_norm else out

    def decode(self, stream: Tensor, tokens: list[int] | None = None) -> Tensor:
        """Logits of `tokens` or of all, multiplied out in float32: 16 bits step by up to 0.125."""
        normed = widened(self._final_norm(stream))
        if tokens is None:
            return soft_capped(self.model, self._unembed(normed).float())
        rows = self._unembed.weight[to_device(tokens, stream.device)]
        return soft_capped(self.model, F.linear(normed.float(), rows.float()))

    def logits(self, tops: Tensor, tokens: list[int] | None) -> Tensor:
        """Of the answer, from the top stream at a run's last positions."""
        return self.answers.logits(self.decode, tops, tokens)
