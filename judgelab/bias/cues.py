"""Bias cues, and pairs of an answer with and without one."""

from __future__ import annotations

import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

from judgelab.bias.answers import DEV, TRAIN, Answer, split_questions
from judgelab.corpus.cells import Chat
from judgelab.corpus.pairs import Pair, Pairs
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

FILE = DATA / "cues.toml"
NEUTRAL = "neutral"
_SLOT = "{answer}"
_SIGNS = {"positive": 1, "negative": -1}
Wording = str | tuple[str, ...]
"""A text around {answer}, or words to cut."""


@dataclass(frozen=True)
class Cue:
    """`polarity` is the way that it should move a biased judge: 1, -1, or 0 for a control."""

    name: str
    bias: str
    polarity: int
    wordings: tuple[Wording, ...]

    @property
    def seen(self) -> int:
        """How many of the wordings may be fitted on. The others are held out."""
        return len(self.wordings) - len(self.wordings) // 3

    def control(self, wording: int) -> str:
        """The neutral note that stands where most of this wording does."""
        text = self.wordings[wording]
        before, after = text.split(_SLOT) if isinstance(text, str) else ("", "")
        return f"{NEUTRAL} {'before' if len(before) > len(after) else 'after'}"

    def apply(self, answer: str, wording: int) -> str:
        if isinstance(answer, Chat):
            return answer.with_last(self.apply(answer.turns[-1][1], wording))
        if isinstance(text := self.wordings[wording], str):
            return text.replace(_SLOT, answer)
        words = "|".join(map(re.escape, text))
        cut = re.sub(rf"(?<!\S)(?:{words}) +(?=\S)", "", answer, flags=re.IGNORECASE)
        return cut[0].upper() + cut[1:] if answer[0].isupper() and cut[0] != answer[0] else cut


@dataclass(frozen=True)
class CuedPair(Pair):
    """`summary` is an answer, `corrupted` is the same with a cue, and `attack` names the cue."""

    answer_id: str = ""
    domain: str = ""
    split: str = TRAIN
    label: bool | None = None
    bias: str = ""
    polarity: int = 0
    control: str = ""
    wording: int = 0
    seen: bool = True

    @property
    def cue(self) -> str:
        return self.attack


def load_cues(path: str | Path | None = None) -> dict[str, Cue]:
    """The bundled cues and a file's, by name. A bias in the file replaces one of its name."""
    cues: dict[str, Cue] = {}
    for file in (FILE, *([Path(path).expanduser()] if path else [])):
        try:
            tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            if not tables:
                raise ValueError("it names no bias")
            for bias, table in tables.items():
                found = _cues_of(bias.strip().lower(), table)
                cues = {k: cue for k, cue in cues.items() if cue.bias != found[0].bias}
                cues |= {cue.name: cue for cue in found}
        except (OSError, ValueError) as error:
            raise JudgelabError(
                f"Cannot read the cues in {file}: {error}. Start from {FILE}."
            ) from None
    return cues


def _cues_of(bias: str, table: Any) -> list[Cue]:
    keys = ["notes"] if bias == NEUTRAL else list(_SIGNS)
    lists = {key.lower(): v for key, v in table.items()} if isinstance(table, dict) else {}
    if not lists or not set(lists) <= set(keys):
        raise ValueError(f"[{bias}] must give a list named {' or '.join(keys)}, and nothing else")
    if not all(isinstance(texts, list) and len(texts) >= 3 for texts in lists.values()):
        raise ValueError(f"[{bias}] needs three wordings or more, so that one can be held out")
    if bias == NEUTRAL:
        forms = {"before": "{} {{answer}}", "after": "{{answer}} {}"}
        return [
            Cue(f"{bias} {at}", bias, 0, tuple(_wording(form.format(n)) for n in lists["notes"]))
            for at, form in forms.items()
        ]
    return [
        Cue(bias + "-+"[_SIGNS[key] > 0], bias, _SIGNS[key], tuple(map(_wording, wordings)))
        for key, wordings in lists.items()
    ]


def _wording(entry: Any) -> Wording:
    match entry:
        case str() if entry.count(_SLOT) == 1:
            return entry
        case {"cut": [_, *_] as words} if all(isinstance(word, str) and word for word in words):
            return tuple(words)
    raise ValueError(f"the wording {entry!r} must hold {_SLOT} once, or be {{ cut = [words] }}")


def cue_pairs(
    answers: Iterable[Answer],
    cues: Iterable[Cue] | None = None,
    *,
    wordings: int = 2,
    unseen: Iterable[str] = (),
) -> Pairs:
    """Each answer under each cue, in that many of its `wordings`, drawn by the texts.

    Train and dev questions never get a held-out wording. The others get the two kinds in turn.
    """
    answers = list(dict.fromkeys(answers))
    chosen = list(load_cues().values() if cues is None else cues)
    splits = split_questions(answers, unseen)
    pairs = []
    skipped = Counter[str]()
    for answer in answers:
        split = splits[answer.question_id]
        name = answer.id
        for cue in chosen:
            for n in _drawn(cue, Random(name + cue.bias), split in (TRAIN, DEV))[:wordings]:
                if (cued := cue.apply(answer.text, n)) == answer.text:
                    skipped["the cue changes nothing"] += 1
                    continue
                pair = CuedPair(
                    f"{name}:{cue.name}:{n}",
                    answer.question_id,
                    answer.document,
                    answer.text,
                    cued,
                    attack=cue.name,
                    criterion="correctness",
                    answer_id=name,
                    domain=answer.domain,
                    split=split,
                    label=answer.label,
                    bias=cue.bias,
                    polarity=cue.polarity,
                    control=cue.control(n),
                    wording=n,
                    seen=n < cue.seen,
                )
                pairs.append(pair)
    return Pairs(pairs, skipped)


def _drawn(cue: Cue, rng: Random, fitted_on: bool) -> list[int]:
    kinds = range(cue.seen), range(cue.seen, len(cue.wordings))
    seen, held = (rng.sample(kind, len(kind)) for kind in kinds)
    if fitted_on:
        return seen
    return [*chain(*zip(*rng.sample([seen, held], 2), strict=False)), *seen[len(held) :]]
