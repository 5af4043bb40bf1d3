"""A judge: a causal language model, its tokenizer, and the prompt that asks it for a rating."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from judgelab.corpus.pairs import AnyPair, PromptPair, digest
from judgelab.corpus.public import Item
from judgelab.errors import JudgelabError
from judgelab.judges.cards import is_spread
from judgelab.judges.devices import LARGE, describe_device, dtype_name
from judgelab.judges.fingerprint import settings_of, weights_hash
from judgelab.judges.interventions import ACTIONS, LAST, PARTS, Intervention, Site, Steering
from judgelab.judges.prompts import Fork, Prompt, Prompter
from judgelab.judges.quantised import quantisation_of
from judgelab.judges.template import Template, load_format, load_template
from judgelab.judges.tiny import TINY


class PromptTooLong(JudgelabError):
    """The prompt does not fit the judge's context. It is never cut."""


@dataclass(frozen=True, eq=False, repr=False)
class Judge:
    name: str
    model: Any
    tokenizer: Any
    template: Template
    edits: tuple[Intervention, ...] = ()
    """What the engines do in every run. `model` and `hooked()` stay as they are."""
    recipe: dict[str, Any] | None = None
    """The arguments with which `load_judge` gives the same weights in another process."""
    has_weights: ClassVar[bool] = True

    def __repr__(self) -> str:
        size = self.model.num_parameters()
        shape = f"{self.layers} layers, {size / 1e6:,.0f}M parameters"
        if self.recipe and self.recipe["name"].lower() in TINY:
            shape = f"{self.layers} layers of random weights, which judge nothing"
        return f"Judge({self.name!r}, {shape}, {self.runs_on})"

    @property
    def runs_on(self) -> str:
        kind = self.quantised or dtype_name(self.model.dtype)
        return f"{kind} on {describe_device(self.model.device)}"

    @property
    def has_chat_format(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def quantised(self) -> str:
        return quantisation_of(self.model)

    @property
    def label(self) -> str:
        """Its name in an estimate, which says how it is quantised."""
        return f"{self.name} in {self.quantised}" if self.quantised else self.name

    @cached_property
    def prompter(self) -> Prompter:
        if self.template.reply and not self.is_reward_model:
            raise JudgelabError(
                f"A template with a reply is for a reward model, and {self.name} writes its "
                "rating. Use one with a cue."
            )
        if self.is_reward_model and self.template.pairwise:
            raise JudgelabError(f"{self.name} scores one text at a time. Leave out the template.")
        pad = self.model.config.get_text_config().pad_token_id if self.is_reward_model else None
        return Prompter(self.tokenizer, self.template, pad)

    @property
    def is_reward_model(self) -> bool:
        """Its head gives one number, the score, in place of the logits."""
        return getattr(getattr(self.model, "lm_head", None), "out_features", None) == 1

    @property
    def fork(self) -> Fork | None:
        return None if self.is_reward_model else self.prompter.fork

    @property
    def is_spelled_out(self) -> bool:
        """Whether its ratings are read as whole answers, which serves scores and not patches."""
        return not self.is_reward_model and self.prompter.is_spelled_out

    @property
    def origin(self) -> str:
        """Its name before any edits."""
        return self.name.split(", ")[0] if self.edits else self.name

    @property
    def ratings(self) -> list[Any]:
        return self.template.ratings

    @property
    def rating_ids(self) -> list[int]:
        """The token of each rating, lowest first.

        A "10" of two tokens has the id after the vocabulary's last, where the engines put it.
        Whole answers are numbered from 0, as is a reward model's one score.
        """
        if self.is_reward_model or self.is_spelled_out:
            return [0] if self.is_reward_model else list(range(len(self.ratings)))
        ids = self.prompter.rating_ids
        if fork := self.fork:
            ids[fork.place] = self.model.config.get_text_config().vocab_size
        return ids

    @property
    def rating_key(self) -> tuple:
        """What is read of the logits, for the store."""
        tokens = self.prompter.spelling.spellings if self.is_spelled_out else self.rating_ids
        return self.ratings, tokens

    @property
    def layers(self) -> int:
        return self.model.config.get_text_config().num_hidden_layers

    @property
    def heads(self) -> int:
        """The attention heads of one layer."""
        return self.model.config.get_text_config().num_attention_heads

    @property
    def layers_with_heads(self) -> list[int]:
        """Those with softmax attention. A linear or recurrent layer has no heads to patch."""
        kinds = getattr(self.model.config.get_text_config(), "layer_types", None)
        softmax = ("attention", "full_attention", "sliding_attention", "chunked_attention")
        return [n for n in range(self.layers) if not kinds or kinds[n] in softmax]

    @property
    def width(self) -> int:
        """The size of the stream."""
        return self.model.config.get_text_config().hidden_size

    @property
    def max_tokens(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    def prompts(self, pair: AnyPair) -> tuple[Prompt, Prompt]:
        """The clean and the corrupt prompt."""
        if isinstance(pair, PromptPair):
            clean, corrupt = map(self.prompter.whole, (pair.clean, pair.corrupt))
            extra = 0
        else:
            sides = zip(self.prompter.sides(pair), pair.rationales, strict=True)
            clean, corrupt = (self.prompter.build(*side, rationale) for side, rationale in sides)
            extra = 0 if self.is_reward_model else self.prompter.spelling.longest
        shorter, longer = sorted([len(clean.ids), len(corrupt.ids)])
        for edit in self.edits:
            if not -shorter <= (edit.site.position or 0) < shorter:
                raise JudgelabError(
                    f"{self.name} is edited at position {edit.site.position}, and a prompt of "
                    f"pair {pair.id!r} has only {shorter} tokens."
                )
        length = longer + extra
        if self.max_tokens and length > self.max_tokens:
            raise PromptTooLong(
                f"Pair {pair.id!r} needs {length:,} tokens and {self.name} reads at most "
                f"{self.max_tokens:,}. Shorten its document, or keep pairs.where(judge.fits)."
            )
        return clean, corrupt

    def encode(self, pair: AnyPair) -> tuple[list[int], list[int]]:
        """The token ids of the clean and the corrupt prompt."""
        clean, corrupt = self.prompts(pair)
        return clean.ids, corrupt.ids

    def fits(self, pair: AnyPair) -> bool:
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
        return replace(self, template=load_format(form, self.has_chat_format))

    def as_grader(self) -> Judge:
        """The same weights, asked to grade an answer to a question from 1 to 10."""
        if self.is_reward_model:
            return self
        return self.with_template("grade-chat" if self.has_chat_format else "grade")

    def with_adapter(
        self,
        *,
        layers: Iterable[int] | None = None,
        components: Iterable[str] | None = None,
        strength: float = 1.0,
    ) -> Judge:
        """The judge loaded anew, with only that part of its adapter, and under the same prompt."""
        from judgelab.judges.load import load_judge

        if not self.recipe:
            raise JudgelabError(f"{self.name} did not come from load_judge, and has no adapter.")
        part: dict[str, Any] = {"adapter_layers": layers, "adapter_components": components}
        part["strength"] = strength
        return load_judge(**self.recipe | part, template=self.template)

    def base(self) -> Judge:
        """The model that it was tuned from, loaded anew, and under the same prompt."""
        from judgelab.judges.load import PRESETS, load_judge

        recipe = self.recipe or {}
        own = recipe["name"] if recipe.get("adapter") else None
        if not (name := own or PRESETS.get(recipe.get("name", "").lower(), {}).get("base")):
            raise JudgelabError(f"{self.name} has no known base model.")
        if "adapter" in PRESETS.get(name.lower(), {}):
            name = PRESETS[name.lower()]["base"]
        device = recipe["device"]
        dtype = recipe["dtype"]
        return load_judge(name, template=self.template, device=device, dtype=dtype)

    @contextmanager
    def set_aside(self) -> Iterator[torch.device]:
        """Keep the weights on the host meanwhile, so that their GPU has room for another model."""
        if is_spread(self.model):
            raise JudgelabError(f"That needs a second model, and {self.name} fills several GPUs.")
        device = self.model.device
        self.model.to("cpu")
        try:
            yield device
        finally:
            gc.collect()
            self.model.to(device)

    def with_random_weights(self, device: torch.device | None = None) -> Judge:
        """A control: the same architecture and prompt, with the seeded weights of a new model."""
        config = copy.deepcopy(self.model.config)
        vars(config).pop("quantization_config", None)
        device = device or self.model.device
        # The host draws the same numbers everywhere, but takes minutes for a large model.
        drawn_on = device if self.model.num_parameters() > LARGE else torch.device("cpu")
        cards = [drawn_on] if drawn_on.type == "cuda" else []
        with torch.random.fork_rng(devices=cards), drawn_on:
            torch.default_generator.manual_seed(0)  # torch.manual_seed would reseed every GPU
            for card in cards:
                torch.cuda.default_generators[card.index or 0].manual_seed(0)
            model = type(self.model)._from_config(config, dtype=self.model.dtype)
        model = model.to(device).eval().requires_grad_(False)
        return Judge(f"{self.name} with random weights", model, self.tokenizer, self.template)

    def with_edits(self, *edits: Intervention, label: str = "edited") -> Judge:
        """The same weights with persistent interventions, each at one position or at None (all).

        A position counts from the start or, if negative, from the end: -1 is the last.
        """
        return replace(
            self, name=f"{self.name}, {label}", edits=self.edits + tuple(map(self._checked, edits))
        )

    def steered(self, direction: Steering, strength: float) -> Judge:
        """The judge with `strength` times the direction added to its last position's stream.

        A direction points the way that its cue moves the judge, so a strength below 0 debiases.
        """
        step = strength * torch.tensor(direction.vector)
        edit = Intervention(Site(direction.layer, "mlp", LAST), "add", step)
        return self.with_edits(edit, label=f"steered {strength:.3g} along {direction.name}")

    def _checked(self, edit: Intervention) -> Intervention:
        """With its own copy of the value, as the model computes with it."""
        site = edit.site
        has_heads = site.component == "head" and site.layer in self.layers_with_heads
        heads = range(self.heads) if has_heads else [] if site.component == "head" else [None]
        known = site.component in PARTS and edit.action in ACTIONS
        if not (known and site.layer in range(self.layers) and site.head in heads):
            raise JudgelabError(f"Cannot {edit.action} at {site} of {self!r}. See docs/bias.md.")
        if not isinstance(site.position, int | None):
            raise JudgelabError(
                f"Give a position as a whole number or None, not {site.position!r}."
            )
        config = self.model.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[site.layer]
        head_size = getattr(config, "head_dim", None) or self.width // self.heads
        size = self.width if site.head is None else head_size
        value = torch.as_tensor(edit.value).detach().to(self.model.device, self.model.dtype).clone()
        if value.shape not in ((), (size,)) or not value.isfinite().all():
            raise JudgelabError(
                f"An edit of {self.name} needs {size} finite numbers at {site}, and this one has "
                f"the shape {tuple(value.shape)}. Use a direction that was fitted on this judge, "
                "and a finite strength."
            )
        if edit.action == "project" and not (value.ndim and value.any()):
            raise JudgelabError(f"To project a direction out, give {size} numbers, not all 0.")
        return replace(edit, value=value)

    def hooked(self) -> Any:
        """A TransformerLens model over the same weights, with a copy of the tokenizer."""
        if self.quantised:
            raise JudgelabError(f"TransformerLens cannot take {self.label}. Use another dtype.")
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        # The bridge rewrites the modules it is given, so it gets a twin that shares the tensors.
        tensors = [*self.model.parameters(), *self.model.buffers()]
        twin = copy.deepcopy(self.model, {id(tensor): tensor for tensor in tensors})
        config = copy.deepcopy(self.model.config)
        return build_bridge_from_module(
            twin,
            type(self.model).__name__,
            hf_config=config,
            tokenizer=copy.deepcopy(self.tokenizer),
        )

    def has_user_hooks(self) -> bool:
        """Whether someone has hooked the model. What a hook does cannot be keyed or replayed."""
        return any(
            not str(getattr(hook, "__module__", "")).startswith("transformers.")
            for module in self.model.modules()
            for hook in [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        )

    def fingerprint(self) -> str:
        """A hash of the weights, settings and edits as they are now, changes in place included."""
        if self.model.device.type == "meta":
            raise JudgelabError(f"{self.name} was unloaded. Run the notebook's set-up cell again.")
        kind = str(self.model.dtype), self.model.device.type
        edits = [(repr(e.site), e.action, torch.as_tensor(e.value).tolist()) for e in self.edits]
        return digest(weights_hash(self.model), settings_of(self.model), kind, *edits)
