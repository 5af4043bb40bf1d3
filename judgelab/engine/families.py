"""One small adapter for each model family: where its parts are, and what is special about them.

docs/development.md shows how to add one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.engine.attention import Scoring
from judgelab.engine.products import Linear, fast_linear, fast_mlp
from judgelab.judges.devices import widened

Rotation = tuple[Tensor, Tensor] | None
"""What multiplies a head's vector, and what multiplies it with its halves swapped."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm whose gain is its weight plus `offset` or, if `centred`, a LayerNorm."""

    module: Any
    eps: float
    offset: float = 0.0
    centred: bool = False

    def __call__(self, stream: Tensor) -> Tensor:
        weight = self.module.weight
        if self.centred:
            bias = self.module.bias.to(stream.dtype)
            return F.layer_norm(stream, weight.shape, weight.to(stream.dtype), bias, self.eps)
        if stream.is_cuda and stream.dtype == weight.dtype and not self.offset:
            return F.rms_norm(stream, weight.shape, weight, self.eps)  # one kernel, not eight
        return self.module(stream)

    def gain(self, stream: Tensor) -> Tensor:
        """What the norm multiplies this stream by, once it is centred."""
        return (widened(self.module.weight) + self.offset) * self._variance(stream).rsqrt()

    def linearised(self, stream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The norm's weight, its factor at each position, and the stream as it leaves it scaled."""
        if self.centred:
            stream = stream - stream.mean(-1, keepdim=True)
        factor = self._variance(stream).rsqrt()
        return widened(self.module.weight) + self.offset, factor, stream * factor

    def _variance(self, stream: Tensor) -> Tensor:
        return stream.square().mean(-1, keepdim=True) + self.eps


@dataclass(frozen=True)
class Block:
    """One layer's parts. `norm` comes before attention, and `mlp` includes its own norms."""

    norm: Norm
    qkv: tuple[Linear, Linear, Linear]
    out: Linear
    mlp: Callable[[Tensor], Tensor]
    head_size: int
    scoring: Scoring
    qk_norms: tuple[Norm, Norm] | None = None
    out_norm: Norm | None = None


class Llama:
    """Also Qwen2, and Qwen3, which norms its queries and keys."""

    norm_offset = 0.0

    def __init__(self, model: Any) -> None:
        self.decoder = getattr(model.base_model, "language_model", model.base_model)
        self.config = self.decoder.config

    def layers(self) -> Any:
        return self.decoder.layers

    def norm(self, module: Any) -> Norm:
        return Norm(module, self.config.rms_norm_eps, self.norm_offset)

    def final_norm(self) -> Norm:
        return self.norm(self.decoder.norm)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.decoder.embed_tokens(ids)

    def rotations(self, stream: Tensor, positions: Tensor) -> list[Rotation]:
        """Each layer's rotary embedding."""
        return [_rotation(*self.decoder.rotary_emb(stream, positions))] * len(self.layers())

    def block(self, layer: Any) -> Block:
        attn = layer.self_attn
        mlp = fast_mlp(layer.mlp)
        before_mlp = self.norm(layer.post_attention_layernorm)
        normed = hasattr(attn, "q_norm")
        return Block(
            norm=self.norm(layer.input_layernorm),
            qkv=(fast_linear(attn.q_proj), fast_linear(attn.k_proj), fast_linear(attn.v_proj)),
            out=fast_linear(attn.o_proj),
            mlp=lambda stream: mlp(before_mlp(stream)),
            head_size=attn.head_dim,
            scoring=Scoring(attn.scaling, getattr(attn, "sliding_window", None)),
            qk_norms=(self.norm(attn.q_norm), self.norm(attn.k_norm)) if normed else None,
        )


class Mistral(Llama):
    """Every layer has the same sliding window."""

    def block(self, layer: Any) -> Block:
        scoring = Scoring(layer.self_attn.scaling, self.config.sliding_window)
        return replace(super().block(layer), scoring=scoring)


class Gemma2(Llama):
    """A norm also follows attention and the MLP, and attention's scores are capped."""

    norm_offset = 1.0

    def block(self, layer: Any) -> Block:
        block = super().block(layer)
        mlp = fast_mlp(layer.mlp)
        before = layer.pre_feedforward_layernorm
        after = layer.post_feedforward_layernorm
        return replace(
            block,
            mlp=lambda stream: after(mlp(before(stream))),
            scoring=replace(block.scoring, cap=self.attention_cap()),
            out_norm=self.norm(layer.post_attention_layernorm),
        )

    def attention_cap(self) -> float | None:
        return self.config.attn_logit_softcapping


class Gemma3(Gemma2):
    """Sliding and full layers each have a rotary embedding of their own."""

    def attention_cap(self) -> None:
        return None

    def rotations(self, stream: Tensor, positions: Tensor) -> list[Rotation]:
        kinds = self.config.layer_types
        rotary = self.decoder.rotary_emb
        by_kind = {kind: _rotation(*rotary(stream, positions, kind)) for kind in set(kinds)}
        return [by_kind[kind] for kind in kinds]


class GPT2(Llama):
    """Learned positions, LayerNorm, and one transposed matrix for queries, keys and values."""

    def layers(self) -> Any:
        return self.decoder.h

    def norm(self, module: Any) -> Norm:
        return Norm(module, module.eps, centred=True)

    def final_norm(self) -> Norm:
        return self.norm(self.decoder.ln_f)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.decoder.wte(ids) + self.decoder.wpe(positions)

    def rotations(self, stream: Tensor, positions: Tensor) -> list[Rotation]:
        return [None] * len(self.layers())

    def block(self, layer: Any) -> Block:
        attn = layer.attn
        mlp = layer.mlp
        before_mlp = self.norm(layer.ln_2)
        thirds = (third.contiguous().T for third in attn.c_attn.weight.chunk(3, 1))
        q, k, v = map(Linear, thirds, attn.c_attn.bias.chunk(3))
        out, up, down = (Linear(m.weight.T, m.bias) for m in (attn.c_proj, mlp.c_fc, mlp.c_proj))
        # The same function in one kernel.
        act = torch.nn.GELU("tanh") if self.config.activation_function == "gelu_new" else mlp.act
        return Block(
            norm=self.norm(layer.ln_1),
            qkv=(q, k, v),
            out=out,
            mlp=lambda stream: down(act(up(before_mlp(stream)))),
            head_size=attn.head_dim,
            scoring=Scoring(attn.scaling),
        )


FAMILIES: dict[str, type[Llama]] = {
    "llama": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "mistral": Mistral,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
}
"""By the `model_type` of the configuration."""


def can_replay(model: Any) -> bool:
    """Whether the model is of a known family, and no token's state depends on later tokens."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    by_length = "'dynamic'" in rope or "'longrope'" in rope
    looks_ahead = getattr(config, "use_bidirectional_attention", False)
    return config.model_type in FAMILIES and not by_length and not looks_ahead


def _rotation(cos: Tensor, sin: Tensor) -> Rotation:
    first, second = sin[:, :, None].chunk(2, -1)
    return cos[:, :, None], torch.cat([-first, second], -1)
