"""A judge: a causal language model, its tokenizer, and the prompt that asks it for a rating."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from judgelab.corpus.pairs import Pair, digest
from judgelab.corpus.tasks import Item
from judgelab.errors import JudgelabError
from judgelab.judges.formats import load_format
from judgelab.judges.prompts import Prompt, Prompter
from judgelab.judges.template import Template, load_template


class PromptTooLong(JudgelabError):
    """The prompt does not fit the judge's context. It is never cut."""


@dataclass(frozen=True, eq=False, repr=False)
class Judge:
    name: str
    model: Any
    tokenizer: Any
    template: Template

    def __repr__(self) -> str:
        size = sum(parameter.numel() for parameter in self.model.parameters())
        return f"Judge({self.name!r}, {self.layers} layers, {size / 1e6:,.0f}M parameters)"

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.template)

    @property
    def ratings(self) -> list[int]:
        return self.template.ratings

    @property
    def rating_ids(self) -> list[int]:
        """The token of each rating, lowest first."""
        return self.prompter.rating_ids

    @property
    def layers(self) -> int:
        return self.model.config.get_text_config().num_hidden_layers

    @property
    def heads(self) -> int:
        """The attention heads of one layer."""
        return self.model.config.get_text_config().num_attention_heads

    @property
    def max_tokens(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    def prompts(self, pair: Pair) -> tuple[Prompt, Prompt]:
        """The clean and the corrupt prompt."""
        clean, corrupt = (
            self.prompter.build(pair.document, summary, pair.criterion)
            for summary in (pair.summary, pair.corrupted)
        )
        length = max(len(clean.ids), len(corrupt.ids))
        if self.max_tokens and length > self.max_tokens:
            raise PromptTooLong(
                f"Pair {pair.id!r} needs {length:,} tokens and {self.name} reads at most "
                f"{self.max_tokens:,}. Shorten its document, or keep pairs.where(judge.fits)."
            )
        return clean, corrupt

    def encode(self, pair: Pair) -> tuple[list[int], list[int]]:
        """The token ids of the clean and the corrupt prompt."""
        clean, corrupt = self.prompts(pair)
        return clean.ids, corrupt.ids

    def fits(self, pair: Pair) -> bool:
        """Whether both of the pair's prompts fit the judge's context."""
        try:
            self.prompts(pair)
        except PromptTooLong:
            return False
        return True

    def length(self, item: Item) -> int:
        """The tokens of an item's prompt, for `load_task_pairs`. Choose a format first."""
        return len(self.prompter.build("", item.content, item.task).ids)

    def single_tokens(self, words: Iterable[str]) -> list[str]:
        """Those words that are one token in running text, each with its leading space."""
        return [f" {word}" for word in words if self.prompter.word_id(f" {word}") is not None]

    def with_template(self, template: str | Path | Template) -> Judge:
        """The same weights under another prompt."""
        return replace(self, template=load_template(template))

    def with_format(self, form: str | Path | Template) -> Judge:
        """The same weights, asked about any task in a format: "rating", "true-false" or a file."""
        return replace(self, template=load_format(form, bool(self.tokenizer.chat_template)))

    def hooked(self) -> Any:
        """A TransformerLens model over the same weights."""
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        # The bridge rewrites the modules it is given, so it gets a twin that shares the tensors.
        tensors = [*self.model.parameters(), *self.model.buffers()]
        twin = copy.deepcopy(self.model, {id(tensor): tensor for tensor in tensors})
        config = copy.deepcopy(self.model.config)
        return build_bridge_from_module(twin, type(self.model).__name__, hf_config=config)

    def has_user_hooks(self) -> bool:
        """Whether someone has hooked the model. What a hook does cannot be keyed or replayed."""
        return any(
            not str(getattr(hook, "__module__", "")).startswith("transformers.")
            for module in self.model.modules()
            for hook in [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        )

    def fingerprint(self) -> str:
        """A hash of the weights and settings as they are now, so an edit in place changes it."""
        if self.model.device.type == "meta":
            raise JudgelabError(f"{self.name} was unloaded. Run the notebook's set-up cell again.")
        weights = xxhash.xxh3_128()
        for parameter in self.model.parameters():
            weights.update(parameter.detach().reshape(-1).view(torch.uint8).cpu().numpy())
        settings = {
            name: value
            for name, value in self.model.config.get_text_config().to_dict().items()
            if not name.startswith("_") and name != "transformers_version"
        }
        kind = str(self.model.dtype), self.model.device.type
        return digest(weights.hexdigest(), repr(sorted(settings.items())), kind)
