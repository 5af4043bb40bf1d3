"""From a template and texts to token ids, with the rating tokens found in context."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from judgelab.corpus.pairs import ADEQUACY
from judgelab.errors import JudgelabError
from judgelab.judges.template import Template

Span = tuple[int, int]


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens. `spans` gives each one's characters, counted from the summary's start."""

    text: str
    ids: list[int]
    spans: list[Span]
    origin: int = 0
    """Where the summary starts in `text`."""

    @property
    def pieces(self) -> list[str]:
        """Each token's text. Where several tokens share a character, the first one gets it."""
        ends = accumulate((self.origin + end for _, end in self.spans), max, initial=0)
        return [self.text[start:end] for start, end in pairwise(ends)]

    def tokens_in(self, start: int, end: int) -> list[int]:
        """Positions of the tokens that touch `summary[start:end]`; if it is empty, of the next."""
        inside = [i for i, (a, b) in enumerate(self.spans) if a < end and b > start and start < end]
        return inside or [next(i for i, (_, b) in enumerate(self.spans) if b > start)]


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

    @property
    def rating_ids(self) -> list[int]:
        """The first token of each rating, as it follows the cue: " 4" and "4" are different."""
        return [tokens[0] for tokens in self._ratings]

    @property
    def fork(self) -> Fork | None:
        return next((Fork(n, *ids) for n, ids in enumerate(self._ratings) if len(ids) == 2), None)

    def build(self, document: str, summary: str, criterion: str) -> Prompt:
        """The prompt, with exactly one BOS, up to the token before the rating."""
        text, fields = self._fill(document, summary, criterion)
        # Tokenise with a rating in place: the cue's last space may belong to the rating's token.
        encoded = self._encode(text + self.template.words[0], return_offsets_mapping=True)
        origin = fields["{summary}"][0]
        ids: list[int] = []
        spans: list[Span] = []
        for token, (a, b) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            tokens = [token]
            if token in self._special and any(x < b and a < y for x, y in fields.values()):
                tokens = self._encode(text[a:b], split_special_tokens=True).input_ids
            ids += tokens
            spans += [(a - origin, b - origin)] * len(tokens)
        if ids[-1] != self.rating_ids[0]:
            raise JudgelabError("The rating merges with the summary's end. Use a longer cue.")
        bos = self.tokenizer.bos_token_id
        if bos is not None and ids[0] != bos:
            ids, spans = [bos, *ids], [(-origin, -origin), *spans]
        return Prompt(text, ids[:-1], spans[:-1], origin)

    def word_id(self, word: str) -> int | None:
        """The token of a word in running text (mind its leading space), or None if it has more."""
        context = self._encode("It is:").input_ids
        *before, last = self._encode(f"It is:{word}").input_ids
        return last if before == context else None

    def cloze(self, prompt: str, answer: str) -> tuple[list[int], int]:
        """A plain text after one BOS, and the first token of the answer that follows a space."""
        before, ids = (
            self._encode(text, split_special_tokens=True).input_ids
            for text in (prompt, f"{prompt} {answer}")
        )
        shared, bos = len(commonprefix([before, ids])), self.tokenizer.bos_token_id
        shared += not self.tokenizer.decode(ids[shared]).strip()  # the space before a digit
        return [bos] * (bos is not None) + ids[:shared], ids[shared]

    @cached_property
    def _special(self) -> set[int]:
        return {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def _encode(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)

    @cached_property
    def _ratings(self) -> list[list[int]]:
        """Each rating's tokens. One rating may have two, if it starts as another does."""
        text, _ = self._fill("Text.", "Text.", next(iter(self.template.criteria), ADEQUACY))
        encoded = [self._encode(text + word).input_ids for word in self.template.words]
        shared = min(len(commonprefix(encoded)), min(map(len, encoded)) - 1)
        ratings = [ids[shared:] for ids in encoded]
        fork = next((ids for ids in ratings[1:] if len(ids) == 2 and ids[:1] in ratings), None)
        for word, ids in zip(self.template.words, ratings, strict=True):
            if (len(ids) != 1 and ids != fork) or ratings.count(ids) > 1:
                raise JudgelabError(
                    f"The rating {word} is not a single token of its own for this judge. "
                    "Use a template whose ratings are short words, or numbers up to 10."
                )
        return ratings

    def _fill(self, document: str, summary: str, criterion: str) -> tuple[str, dict[str, Span]]:
        """The text, and where the user's texts lie in it. They go in last, so they stay text."""
        frame = self.template.wording(criterion)
        if self.template.chat:
            if not self.tokenizer.chat_template:
                raise JudgelabError("This judge has no chat format. Use template='plain'.")
            turns = [
                {"role": role, "content": example[key]}
                for example in self.template.examples
                for role, key in (("user", "user"), ("assistant", "reply"))
            ]
            turns.append({"role": "user", "content": frame})
            frame = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        values = {"{document}": document, "{summary}": summary}
        text, fields = "", {}
        for part in re.split(r"(\{document\}|\{summary\})", frame):
            if part in values:
                fields[part] = (len(text), len(text) + len(values[part]))
            text += values.get(part, part)
        return text + self.template.cue, fields
