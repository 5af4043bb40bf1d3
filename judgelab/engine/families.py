"""The one file that knows how Llama, Mistral, Qwen2, Qwen3 and Gemma-3 are put together."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.engine.attention import Sight
from judgelab.engine.products import mlp_twin, twin
from judgelab.engine.tensors import sent, widened

Rotation = tuple[Tensor, Tensor]
"""What multiplies a head's vector, and what multiplies it with its halves swapped."""
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")


def can_replay(model: Any) -> bool:
    """Whether the model is of a known family, and no token's state depends on later tokens."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    by_length = "'dynamic'" in rope or "'longrope'" in rope
    looks_ahead = getattr(config, "use_bidirectional_attention", False)
    return config.model_type in FAMILIES and not by_length and not looks_ahead


def soft_capped(model: Any, logits: Tensor) -> Tensor:
    cap = getattr(model.config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits


class Blocks:
    """A model's own modules, called a part of a block at a time. The attention is the caller's."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.decoder = getattr(model.model, "language_model", model.model)  # Gemma-3's wrapper
        self.config = self.decoder.config
        self.gemma = self.config.model_type == "gemma3_text"
        self.layers = list(self.decoder.layers)
        self.attention = [twin(layer.self_attn) for layer in self.layers]
        self.size: int = self.attention[0].head_dim
        self.mlps = [mlp_twin(layer.mlp) for layer in self.layers]
        self.unembed = twin(model).lm_head
        mistral = self.config.sliding_window if self.config.model_type == "mistral" else None
        self._windows = [getattr(module, "sliding_window", mistral) for module in self.attention]

    def scale(self, layer: int) -> float:
        return self.attention[layer].scaling

    def window(self, layer: int) -> int | None:
        return self._windows[layer]

    def softmax(self, layer: int, products: Tensor, sight: Sight) -> Tensor:
        """Attention weights, from the products of queries and keys."""
        seen = sight.mask(self.window(layer))
        return (products * self.scale(layer)).masked_fill(~seen, -torch.inf).softmax(-1)

    def embed(self, ids: list[int]) -> Tensor:
        return self.decoder.embed_tokens(sent([ids], self.model.device))

    def rotations(self, stream: Tensor, places: Sequence[int]) -> list[Rotation]:
        """Each layer's rotary embedding for a stream whose tokens are at `places`."""
        positions = sent([places], stream.device)

        def rotation(*kind: str) -> Rotation:
            cos, sin = (
                part[:, :, None] for part in self.decoder.rotary_emb(stream, positions, *kind)
            )
            first, second = sin.chunk(2, -1)
            return cos, torch.cat([-first, second], -1)

        if not self.gemma:
            return [rotation()] * len(self.layers)
        by_kind = {kind: rotation(kind) for kind in set(self.config.layer_types)}
        return [by_kind[kind] for kind in self.config.layer_types]

    def projected(self, layer: int, stream: Tensor, rotation: Rotation) -> list[Tensor]:
        """Queries, keys and values as they meet: [rows, positions, heads or groups, head size]."""
        q, k, v = self._qkv(layer, stream)
        return [*self._turned(layer, q, k, rotation), v]

    def _qkv(self, layer: int, stream: Tensor) -> list[Tensor]:
        module, normed = (
            self.attention[layer],
            self._normed(self.layers[layer].input_layernorm, stream),
        )
        projections = module.q_proj, module.k_proj, module.v_proj
        return [project(normed).unflatten(-1, (-1, module.head_dim)) for project in projections]

    def _turned(self, layer: int, q: Tensor, k: Tensor, rotation: Rotation) -> list[Tensor]:
        """Normed, where the family does that, and rotated."""
        module, (cos, sin) = self.attention[layer], rotation
        if "q_norm" in module._modules:
            q, k = self._normed(module.q_norm, q), self._normed(module.k_norm, k)
        return [torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin) for x in (q, k)]

    def _normed(self, norm: Any, stream: Tensor) -> Tensor:
        """On a GPU, one kernel takes the place of the module's eight."""
        if self.gemma or not stream.is_cuda or stream.dtype != norm.weight.dtype:
            return norm(stream)
        return F.rms_norm(stream, stream.shape[-1:], norm.weight, norm.variance_epsilon)

    def attn(self, layer: int, heads: Tensor) -> Tensor:
        """What attention adds to the stream, given its heads' outputs."""
        out = self.attention[layer].o_proj(heads.flatten(-2))
        return self.layers[layer].post_attention_layernorm(out) if self.gemma else out

    def mlp(self, layer: int, stream: Tensor) -> Tensor:
        """What the MLP adds to the stream."""
        block = self.layers[layer]
        if self.gemma:
            out = self.mlps[layer](block.pre_feedforward_layernorm(stream))
            return block.post_feedforward_layernorm(out)
        return self.mlps[layer](self._normed(block.post_attention_layernorm, stream))

    def logits(self, stream: Tensor, tokens: list[int] | None = None) -> Tensor:
        """Logits of every token or, multiplied out in float32, of `tokens` alone."""
        normed, head = self.decoder.norm(stream), self.model.lm_head
        if tokens is None:
            return soft_capped(self.model, self.unembed(normed).float())
        rows = head.weight[sent(tokens, stream.device)]
        return soft_capped(self.model, F.linear(normed.float(), rows.float()))


class HeadBlocks(Blocks):
    """The same blocks with each head apart. Heads' tensors are [rows, heads, positions, size]."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.count = self.config.num_attention_heads
        self.every = torch.arange(self.count, device=model.device)
        self._group = self.every // (self.count // self.config.num_key_value_heads)

    def qkv(self, layer: int, stream: Tensor) -> list[Tensor]:
        """Queries, keys and values before `turned`. Each head has its own copy of its group's."""
        q, k, v = (part.transpose(1, 2) for part in self._qkv(layer, stream))
        return [q, k[:, self._group], v[:, self._group]]

    def own_qkv(self, layer: int, streams: Tensor, heads: Tensor) -> list[Tensor]:
        """As `qkv`, for `heads` that each read a stream of their own."""
        normed = self.layers[layer].input_layernorm(streams)
        return [
            torch.einsum("rhtd,hsd->rhts", normed, weight) + bias
            for weight, bias in self._readers(layer, heads)
        ]

    def own_gradients(self, layer: int, stream: Tensor, slopes: Sequence[Tensor]) -> Tensor:
        """From gradients at `qkv` to those at each one's own copy of the stream, before the norm.

        Gives [rows, 3 * heads, positions, hidden], in float32 or wider.
        """
        readers = zip(slopes, self._readers(layer, self.every), strict=True)
        at_norm = torch.cat(
            [torch.einsum("rhts,hsd->rhtd", widened(g), widened(w)) for g, (w, _) in readers], 1
        )
        stream = widened(stream)[:, None]
        factor, square = self._rms(self.layers[layer].input_layernorm, stream)
        scaled = at_norm.mul_(factor)
        along = torch.linalg.vecdot(scaled, stream)[..., None] / (stream.shape[-1] * square)
        return scaled.addcmul_(along, stream, value=-1)

    def turned(self, layer: int, q: Tensor, k: Tensor, rotation: Any) -> tuple[Tensor, Tensor]:
        """Queries and keys as they meet: normed, where the family does that, and rotated."""
        q, k = self._turned(layer, q.transpose(1, 2), k.transpose(1, 2), rotation)
        return q.transpose(1, 2), k.transpose(1, 2)

    def writes(self, layer: int, outputs: Tensor, heads: Tensor) -> Tensor:
        """What each of `heads` adds to the stream, given the `outputs` of all.

        Gemma norms their sum. Each head is scaled as the sum is, so they still add up to it.
        """
        weight = self.layers[layer].self_attn.o_proj.weight.unflatten(1, (self.count, -1))
        if len(heads) < self.count:
            weight = weight[:, heads]
        written = widened(torch.einsum("rhts,dhs->rhtd", outputs[:, heads], weight))
        if not self.gemma:
            return written
        total = widened(self.attention[layer].o_proj(outputs.transpose(1, 2).flatten(-2)))
        return written * self._rms(self.layers[layer].post_attention_layernorm, total)[0][:, None]

    def _readers(self, layer: int, heads: Tensor) -> list[tuple[Tensor, Tensor | float]]:
        """For q, k and v: each head's weight [heads, size, hidden] and bias."""
        module, found = self.layers[layer].self_attn, []
        for name, rows in zip("qkv", (heads, *[self._group[heads]] * 2), strict=True):
            linear, shape = getattr(module, f"{name}_proj"), (-1, module.head_dim)
            bias = 0.0 if linear.bias is None else linear.bias.view(shape)[rows, None]
            found.append((linear.weight.unflatten(0, shape)[rows], bias))
        return found

    def _rms(self, norm: Any, stream: Tensor) -> tuple[Tensor, Tensor]:
        """What a norm multiplies the stream by, and the mean square that it divides out."""
        square = stream.square().mean(-1, keepdim=True) + self.config.rms_norm_eps
        return (widened(norm.weight) + self.gemma) * square.rsqrt(), square
