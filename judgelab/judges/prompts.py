"""From a template and texts to token ids, with the rating tokens found in context."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import accumulate, chain, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from judgelab.corpus.cells import Chat, Turn
from judgelab.corpus.pairs import ADEQUACY, Pair
from judgelab.errors import JudgelabError
from judgelab.judges.spelling import Spelling
from judgelab.judges.template import SIDES, Template

Span = tuple[int, int]
Fields = Iterable[tuple[str, str]]
_DATE = {f"%{code}": f"{datetime(2024, 7, 26):%{code}}" for code in "aAbBdeFHIjmMpSTxyY"}
_DATE |= {"%-d": "26", "%-m": "7"}
FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('{code}', '{text}')" for code, text in _DATE.items())
    + " }}{% endmacro +%}"
)
"""Goes before a chat format that prints today's date, so that a prompt is the same every day."""
THINK = "<think>"
THOUGHT = "</think>"
KEPT = 4096
"""Prompts that a judge keeps, since a sweep needs each one several times."""


class Side(NamedTuple):
    """What fills one prompt: the arguments of `Prompter.build`."""

    document: str
    text: str
    criterion: str
    fields: tuple[tuple[str, str], ...]


def sides_of(template: Template, pair: Pair) -> list[Side]:
    """The clean and the corrupt one. Under a pairwise template, they are a swap."""
    texts = pair.summary, pair.corrupted
    orders = [texts, texts[::-1]] if template.pairwise else [(), ()]
    answers = [tuple(zip(("answer_a", "answer_b"), order, strict=False)) for order in orders]
    return [
        Side(pair.document, text, pair.criterion, pair.fields + more)
        for text, more in zip(texts, answers, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt's tokens. `spans` gives each one's characters, counted from the summary's start."""

    text: str
    ids: list[int]
    spans: np.ndarray
    origin: int = 0
    """Where the summary starts in `text`."""
    judged: str = ""
    """The summary or, in a pairwise prompt, the text from one answer to the end of the other."""

    @property
    def pieces(self) -> list[str]:
        """Each token's text. Where several tokens share a character, the first one gets it."""
        ends = accumulate((self.origin + self.spans[:, 1]).tolist(), max, initial=0)
        return [self.text[start:end] for start, end in pairwise(ends)]

    def tokens_in(self, start: int, end: int) -> list[int]:
        """Positions of the tokens that touch `summary[start:end]`; if it is empty, of the next."""
        later = self.spans[:, 1] > start
        inside = np.flatnonzero(later & (self.spans[:, 0] < end)).tolist() if start < end else []
        return inside or [int(later.argmax()) if later.any() else len(self.ids) - 1]

    def tokens_of(self, summary: str) -> range:
        first, *rest = self.tokens_in(0, len(summary))
        return range(first, max([first, *rest]) + 1)


class Fork(NamedTuple):
    """A rating of two tokens, whose first is another rating: "10" as "1" and "0"."""

    place: int
    """Among the ratings."""
    first: int
    second: int


@dataclass(frozen=True)
class Prompter:
    """Builds one tokenizer's prompts from one template."""

    tokenizer: Any
    template: Template
    pad: int | None = None
    """A reward model is read at the last token that is not this one."""
    _built: dict[tuple, Prompt] = field(default_factory=dict, init=False, compare=False, repr=False)
    _following: dict[tuple, list[int | None]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def __reduce__(self) -> tuple:
        return Prompter, (self.tokenizer, self.template, self.pad)

    @property
    def rating_ids(self) -> list[int]:
        """The first token of each rating, as it follows the cue: " 4" and "4" are different."""
        return [ways[0][0] for ways in self._spellings]

    @cached_property
    def fork(self) -> Fork | None:
        """The one rating of two tokens that starts as another does, if all others have one."""
        ratings = [tokens for ways in self._spellings for tokens in ways]
        longer = [(n, tokens) for n, tokens in enumerate(ratings) if len(tokens) > 1]
        if len(longer) != 1 or len(ratings) > len(self._spellings):
            return None
        ((place, tokens),) = longer
        return (
            Fork(place, *tokens) if place and len(tokens) == 2 and tokens[:1] in ratings else None
        )

    @cached_property
    def is_spelled_out(self) -> bool:
        """Whether it takes more than a first token, or a `fork`, to tell the ratings apart."""
        ratings = [tokens for ways in self._spellings for tokens in ways]
        if self.template.answers:
            return len(set(self.rating_ids)) < len(ratings) and not self.fork
        return len(ratings) > len(self._spellings) or (max(map(len, ratings)) > 1 and not self.fork)

    @cached_property
    def spelling(self) -> Spelling:
        """The ratings' tokens, as far as they are read."""
        if not self.is_spelled_out:
            return Spelling([[ways[0][: 2 if self.fork else 1]] for ways in self._spellings])
        if self.template.answers:
            return Spelling(self._spellings)
        tokens = self.tokenizer.get_vocab().items()
        return Spelling(self._spellings, sorted(n for text, n in tokens if text[0] in "0123456789"))

    def sides(self, pair: Pair) -> list[Side]:
        return sides_of(self.template, pair)

    def build(
        self, document: str, summary: str, criterion: str, fields: Fields = (), rationale: str = ""
    ) -> Prompt:
        """The prompt, up to the token before the rating.

        `fields` fill more of the template's braces, and a `rationale` goes before the cue.
        """
        given = document, summary, criterion, tuple(fields), rationale
        key = *given, getattr(document, "turns", None), getattr(summary, "turns", None)
        prompt = self._built.pop(key, None) or self._build(*given)
        self._built[key] = prompt
        if len(self._built) > KEPT:
            del self._built[next(iter(self._built))]
        return replace(prompt, ids=list(prompt.ids))

    def _build(
        self, document: str, summary: str, criterion: str, fields: Fields, rationale: str
    ) -> Prompt:
        self.template.check_texts(document, [name for name, _ in fields])
        text, judged, given = self._fill(document, summary, criterion, fields)
        origin = judged[0]
        own = text[slice(*judged)]
        if self.template.reply:
            ids, spans = self._tokens(text, origin, given)
            if not self.template.chat and (ending := self._added[1]):
                ids += ending
                spans = np.vstack([spans, np.full((len(ending), 2), len(text) - origin)])
            while ids[-1] == self.pad:
                ids = ids[:-1]
                spans = spans[:-1]
            return Prompt(text, ids, spans, origin, own)
        opened = text[max(end for _, end in given) :] if self.template.thinking else ""
        if self._cue_merges and not rationale:
            text += " "
        given.append((len(text), len(text) + len(rationale)))
        text += rationale + _end_of_thought(opened + rationale) + self.template.cue
        # Tokenise with a rating in place: the cue's last space may belong to the rating's token.
        ids, spans = self._tokens(text + self.template.words[0], origin, given)
        size = len(rating := self._spellings[0][0])
        if tuple(ids[-size:]) != rating:
            raise JudgelabError("The rating merges with the text before it. Use a longer cue.")
        return Prompt(text, ids[:-size], spans[:-size], origin, own)

    def opening(self, document: str, summary: str, criterion: str, fields: Fields = ()) -> Prompt:
        """The prompt with no cue, after which the judge writes freely."""
        self.template.check_texts(document, [name for name, _ in fields])
        text, (origin, _), given = self._fill(document, summary, criterion, fields)
        return Prompt(text, *self._tokens(text, origin, given), origin)

    @cached_property
    def _sample(self) -> tuple[str, Span, list[Span]]:
        """A prompt before its cue, around texts that say nothing."""
        return self._fill("Text.", "Text.", next(iter(self.template.criteria), ADEQUACY))

    @property
    def opens_thought(self) -> bool:
        """Whether the chat format starts the reply inside a thought."""
        text, _, given = self._sample
        return is_thinking(text[given[-1][1] :])

    @cached_property
    def _cue_merges(self) -> bool:
        """Whether the cue changes the chat format's last token, as "[" does that of "[/INST]"."""
        text = self._sample[0][-200:]
        cue = self.template.cue
        if not self.template.chat or not cue[:1].strip() or text[-1].isspace():
            return False
        own = self._encode(text).input_ids
        return self._encode(text + cue).input_ids[: len(own)] != own

    def whole(self, text: str) -> Prompt:
        """A text with no template, after one BOS if the tokenizer has one."""
        return Prompt(text, *self._tokens(text, 0, [], plain=True), 0, text)

    def _tokens(
        self, text: str, origin: int, given: list[Span], plain: bool = False
    ) -> tuple[list[int], np.ndarray]:
        """A special token's string is plain text inside the spans that the user has `given`."""
        encoded = self._encode(text, return_offsets_mapping=True, return_attention_mask=False)
        ids = encoded.input_ids
        spans = encoded.offset_mapping
        for place in reversed([n for n, token in enumerate(ids) if token in self._special]):
            a, b = spans[place]
            if any(x < b and a < y for x, y in given):
                tokens = self._encode(text[a:b], split_special_tokens=True).input_ids
                ids[place : place + 1] = tokens
                spans[place : place + 1] = [(a, b)] * len(tokens)
        bos = self.tokenizer.bos_token_id
        if bos is not None and ids[0] != bos and (plain or self._needs_bos):
            ids = [bos, *ids]
            spans = [(0, 0), *spans]
        return ids, np.fromiter(chain(*spans), np.int32).reshape(-1, 2) - origin

    def word_id(self, word: str) -> int | None:
        """The token of a word in running text (mind its leading space), or None if it has more."""
        context = self._encode("It is:").input_ids
        *before, last = self._encode(f"It is:{word}").input_ids
        return last if before == context else None

    def next_ids(self, context: str, words: tuple[str, ...]) -> list[int | None]:
        """For each word, the one token that adds it to a text, if there is one."""
        if (key := (context, words)) not in self._following:
            before, *longer = self._encode([context, *(context + word for word in words)]).input_ids
            self._following[key] = [
                ids[-1] if ids[:-1] == before else self._alone(before[-2:], word)
                for word, ids in zip(words, longer, strict=True)
            ]
        return self._following[key]

    def _alone(self, before: list[int], word: str) -> int | None:
        """A model that has read 17 can write 00, though 1700 would be one token."""
        alone = self._encode(word).input_ids
        decode = self.tokenizer.decode
        fits = len(alone) == 1 and decode(before + alone) == decode(before) + word
        return alone[0] if fits else None

    def cloze(self, prompt: str, answer: str) -> tuple[list[int], int]:
        """A plain text after one BOS, and the first token of the answer that follows a space."""
        before, ids = (
            self._encode(text, split_special_tokens=True).input_ids
            for text in (prompt, f"{prompt} {answer}")
        )
        shared = len(commonprefix([before, ids]))
        bos = self.tokenizer.bos_token_id
        shared += not self.tokenizer.decode(ids[shared]).strip()  # the space before a digit
        return ids[:shared] if bos is None else [bos, *ids[:shared]], ids[shared]

    @cached_property
    def _needs_bos(self) -> bool:
        """A reward model gets one only if its tokenizer adds one, as in its training."""
        if self.template.reply and not self.template.chat:
            return self._added[0] == [self.tokenizer.bos_token_id]
        return not self.template.chat

    @cached_property
    def _added(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a text, and after it."""
        ids = self.tokenizer("a").input_ids
        bare = self._encode("a").input_ids
        start = ids.index(bare[0])
        return ids[:start], ids[start + len(bare) :]

    @cached_property
    def _special(self) -> set[int]:
        return {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def _encode(self, text: str | list[str], **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)

    @cached_property
    def _spellings(self) -> list[list[tuple[int, ...]]]:
        """Each rating's tokens, in each way to write it, after those that all of them share."""
        text = self._sample[0][-200:] + (" " if self._cue_merges else "") + self.template.cue
        words = self.template.spellings
        encoded = {word: self._encode(text + word).input_ids for word in chain(*words)}
        shared = min(len(commonprefix([*encoded.values()])), min(map(len, encoded.values())) - 1)
        if len(set(map(tuple, encoded.values()))) < len(encoded):
            raise JudgelabError("Two of the template's answers are the same to this judge.")
        return [[tuple(encoded[word][shared:]) for word in ways] for ways in words]

    def _fill(
        self, document: str, summary: str, criterion: str, fields: Fields = ()
    ) -> tuple[str, Span, list[Span]]:
        """The text before the cue, the span that is judged, and all the user's texts' spans.

        Those texts go in last, so they stay text.
        """
        slots = SIDES if self.template.pairwise else ["{summary}"]
        values = dict.fromkeys(slots, summary) | {f"{{{name}}}": value for name, value in fields}
        values |= {"{document}": document, "{summary}": summary}
        values["{criterion}"] = self.template.named(criterion)
        system, prompt = self.template.wording(criterion)
        turns = [("user", prompt)]
        if reply := self.template.reply:
            turns = self._turns(prompt, "user", values) + self._turns(reply, "assistant", values)
            slots = [name for name in values if name.startswith("{summary")]
        text = ""
        judged = list[int]()
        given = list[tuple[int, int]]()
        for part in re.split(f"({'|'.join(map(re.escape, values))})", self._frame(system, turns)):
            if part in values:
                given.append((len(text), len(text) + len(values[part])))
            if part in slots:
                judged += given[-1]
            text += values.get(part, part)
        return text, (judged[0], judged[-1]), given

    def _turns(self, wording: str, speaker: str, values: dict[str, str]) -> list[Turn]:
        """A reward model's turn that is one field with a chat in it becomes that chat's turns.

        Each gets a field of its own in `values`.
        """
        if not isinstance(chat := values.get(wording.strip()), Chat):
            return [(speaker, wording)]
        turns = chat.turns if self.template.chat else [(speaker, str(Chat.of(chat.turns)))]
        names = [f"{wording.strip()[:-1]}:turn {n}}}" for n in range(len(turns))]
        values |= zip(names, (said for _, said in turns), strict=True)
        return [(role, name) for (role, _), name in zip(turns, names, strict=True)]

    def _frame(self, system: str, turns: list[Turn]) -> str:
        """The prompt with its fields still empty."""
        if is_thinking(self.template.cue):
            raise JudgelabError(f"The cue opens a {THINK} block. Close it before the rating.")
        if not self.template.chat:
            return "\n\n".join(filter(None, [system, *(said for _, said in turns)]))
        if not self.tokenizer.chat_template:
            raise JudgelabError("This judge has no chat format. Use a template without chat.")
        if turns[0][0] == "system" and turns[1:]:
            system = "\n\n".join(filter(None, [system, turns[0][1]]))
            turns = turns[1:]
        for example in reversed(self.template.examples):
            turns = [("user", example["user"]), ("assistant", example["reply"]), *turns]
        if system and self._shows_system_turn:
            turns = [("system", system), *turns]
        elif system:
            turns = [(turns[0][0], f"{system}\n\n{turns[0][1]}"), *turns[1:]]
        try:
            text = self._render(turns)
        except TemplateError as error:
            raise JudgelabError(f"This judge's chat format refuses the turns ({error}).") from None
        if self.template.thinking or self.template.reply:
            return text
        return text + _end_of_thought(text.rpartition(turns[-1][1].strip())[2])

    @cached_property
    def _shows_system_turn(self) -> bool:
        """Some chat formats reject one, and some pass over it."""
        turns = [("system", "{system}"), ("user", "Text."), ("assistant", "Text.")]
        try:
            return "{system}" in self._render(turns if self.template.reply else turns[:2])
        except TemplateError:
            return False

    def _render(self, turns: list[Turn]) -> str:
        source = self.tokenizer.get_chat_template()
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": said} for role, said in turns],
            tokenize=False,
            add_generation_prompt=not self.template.reply,
            enable_thinking=self.template.thinking,
            chat_template=FIXED_DATE + source if "strftime_now" in source else source,
        )


def is_thinking(reply: str) -> bool:
    return reply.rfind(THINK) > reply.rfind(THOUGHT)


def _end_of_thought(reply: str) -> str:
    """A number inside a thought is not the judge's answer, so an open one is closed."""
    return f"\n{THOUGHT}\n\n" if is_thinking(reply) else ""
