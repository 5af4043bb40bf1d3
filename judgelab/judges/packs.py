"""The prompts of one training step, packed so that what they share runs once."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from judgelab.engine.families import can_replay
from judgelab.engine.network import soft_capped
from judgelab.errors import JudgelabError


class Pack:
    """A tree of prompts, flattened. Each token attends to its own ancestors alone."""

    def __init__(self, prompts: Iterable[list[int]]) -> None:
        self._nodes: dict[tuple[int, int], int] = {}  # (parent's index, token) -> index
        self.paths: list[list[int]] = []
        """For each prompt, where its tokens lie."""
        for ids in prompts:
            path = [-1]
            for token in ids:
                path.append(self._nodes.setdefault((path[-1], token), len(self._nodes)))
            self.paths.append(path[1:])
        self.size = len(self._nodes)
        self.ids = torch.tensor([[token for _, token in self._nodes]])

    @cached_property
    def ancestors(self) -> Tensor:
        mask = torch.eye(self.size, dtype=torch.bool)
        for (parent, _), index in self._nodes.items():
            if parent >= 0:
                mask[index] |= mask[parent]
        return mask

    def run(self, model: Any) -> Tensor:
        """The final hidden state of each token."""
        ids = self.ids.to(model.device)
        config = model.config.get_text_config()
        if not can_replay(model):  # a mask means nothing to a recurrent layer, for one
            runs = [_hidden(model, ids[:, path]) for path in self.paths]
            places = {node: row for row, node in enumerate(n for p in self.paths for n in p)}
            return torch.cat(runs)[[places[node] for node in range(self.size)]]
        positions = self.ancestors.sum(1) - 1

        def mask(window: int | None) -> Tensor:
            seen = self.ancestors & (positions[:, None] - positions < (window or self.size))
            blocked = torch.where(seen, 0.0, torch.finfo(model.dtype).min / 2)
            return blocked[None, None].to(model.device, model.dtype)

        masks: Any = mask(getattr(config, "sliding_window", None))
        if hasattr(config, "layer_types"):
            masks = {"sliding_attention": masks, "full_attention": mask(None)}
        return _hidden(
            model, ids, position_ids=positions[None].to(ids.device), attention_mask=masks
        )


def _hidden(model: Any, ids: Tensor, **more: Any) -> Tensor:
    return model.base_model(input_ids=ids, use_cache=False, **more).last_hidden_state[0]


def head_of(model: Any) -> Callable[[Tensor], Tensor]:
    """From final hidden states to the model's own logits, in float32."""
    unembed = model.get_output_embeddings()

    def head(hidden: Tensor) -> Tensor:
        return soft_capped(model, unembed(hidden.to(unembed.weight.dtype)).float())

    with torch.no_grad():
        ids = torch.arange(8, device=model.device)[None]
        own = model(input_ids=ids, use_cache=False).logits[0].float()
        if (head(_hidden(model, ids)) - own).norm() > 0.02 * own.norm():
            raise JudgelabError(
                f"A {model.config.model_type} model cannot be trained here: its logits are more "
                "than an unembedding of its last hidden state."
            )
    return head


def use_tree_attention(model: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register("judgelab_tree", tree_attention)
    if model.config.model_type in ("llama", "qwen2", "qwen3", "mistral") and can_replay(model):
        model.set_attn_implementation("judgelab_tree")


def tree_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **named: Any
) -> tuple[Tensor, None]:
    """Attention over one pack, in blocks of queries that skip the keys after them.

    On a CPU this trains faster than PyTorch's fused kernel does under a mask.
    """
    q, k, mask = (part[0].to(v.dtype) for part in (q * named["scaling"], k, mask))
    blocks = []
    start = 0
    for block in q.unflatten(0, (len(k), -1)).split(128, dim=2):
        shape = block.shape[1:3]
        end = start + block.shape[2]
        visible = mask[0, start:end, :end].repeat(shape[0], 1)
        weights = torch.baddbmm(visible, block.flatten(1, 2), k[:, :end].mT).softmax(-1)
        blocks.append((weights @ v[0, :, :end]).unflatten(1, shape))
        start = end
    return torch.cat(blocks, dim=2).flatten(0, 1).transpose(0, 1)[None], None
