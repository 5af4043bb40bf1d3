"""Articles, and pairs of a clean and a corrupt summary."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import overload

from judgelab.corpus.cells import as_keyword
from judgelab.corpus.edits import Edit, find_edits
from judgelab.errors import JudgelabError

READABILITY = "Readability"
ADEQUACY = "Adequacy"
HARMLESS = "harmless"
"""The `attack` of a control pair, whose edit keeps the meaning."""


def usual_criterion(attack: str) -> str:
    """The criterion that an attack's name implies."""
    return READABILITY if attack.lower().startswith("read_") else ADEQUACY


def criterion_named(typed: str) -> str:
    """A name in any letter case is the one criterion. A sentence stays as it was typed."""
    return name.capitalize() if (name := as_keyword(typed)).isalpha() else typed


def pairs_from(pairs: int, documents: int) -> str:
    """Such as "2 pairs from 1 document"."""
    return f"{pairs} pair{'s' * (pairs != 1)} from {documents} document{'s' * (documents != 1)}"


def digest(*parts: object) -> str:
    """A short hash of JSON values, the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


class UniqueNames:
    """Numbers a name that repeats: a, a#2, a#3."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def new(self, wanted: str) -> str:
        name = wanted
        while self._uses[name]:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] += 1
        return name


@dataclass(frozen=True)
class Article:
    """A document and one good summary of it."""

    id: str
    document: str
    summary: str


@dataclass(frozen=True)
class Pair:
    """A clean summary and a corrupted one of the same document."""

    id: str
    document_id: str
    document: str
    summary: str
    corrupted: str
    attack: str = "unnamed"
    criterion: str = ADEQUACY
    fields: tuple[tuple[str, str], ...] = field(default=(), kw_only=True, repr=False)
    """Names and texts that fill more fields of a prompt."""
    rationales: tuple[str, str] = field(default=("", ""), kw_only=True, repr=False)
    """What the judge wrote before its clean and its corrupt rating."""

    @cached_property
    def edits(self) -> tuple[Edit, ...]:
        """Where the two summaries differ, computed from the texts alone."""
        return find_edits(self.summary, self.corrupted)


@dataclass(frozen=True)
class PromptPair:
    """Two whole prompts, read with no template. `answer` is right for `clean`, and `foil` wrong.

    Each of those is one token's text, or a list of them. Pairs that share a `document_id` stay
    together in a bootstrap; by default each is a document of its own.
    """

    id: str
    clean: str
    corrupt: str
    answer: str | Sequence[str]
    foil: str | Sequence[str]
    document_id: str = ""
    attack: str = "unnamed"
    criterion: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        for name in "answer", "foil":
            if not isinstance(words := getattr(self, name), str):
                object.__setattr__(self, name, tuple(words) if isinstance(words, Iterable) else ())
        object.__setattr__(self, "id", str(self.id))
        document = self.id if self.document_id in (None, "") else self.document_id
        object.__setattr__(self, "document_id", str(document))
        texts = self.clean, self.corrupt, *self.answers, *self.foils
        if not (self.answers and self.foils and all(isinstance(t, str) and t for t in texts)):
            raise JudgelabError(
                f"Pair {self.id!r} needs two prompts, an answer and a foil, each as text."
            )
        if repeated := [word for word, count in Counter(texts[2:]).items() if count > 1]:
            raise JudgelabError(f"Pair {self.id!r} has {repeated[0]!r} twice as answer or foil.")

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer,) if isinstance(self.answer, str) else tuple(self.answer)

    @property
    def foils(self) -> tuple[str, ...]:
        return (self.foil,) if isinstance(self.foil, str) else tuple(self.foil)


AnyPair = Pair | PromptPair


def check_texts(pairs: Iterable[AnyPair], work: str) -> None:
    if any(isinstance(pair, PromptPair) for pair in pairs):
        raise JudgelabError(f"{work} with Pairs. A PromptPair has no document, summary or rating.")


def check_ids(pairs: Iterable[AnyPair]) -> None:
    for pair_id, count in Counter(pair.id for pair in pairs).most_common(1):
        if count > 1:
            raise JudgelabError(f"{count} pairs have the id {pair_id!r}. Give each its own.")


class Pairs(Sequence[Pair]):
    """A sliceable sequence of pairs. `skipped` counts, by reason, what gave no pair."""

    def __init__(self, pairs: Iterable[Pair], skipped: Mapping[str, int] | None = None) -> None:
        self._pairs = tuple(pairs)
        self.skipped = dict(skipped or {})
        check_ids(self._pairs)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> Pairs: ...
    def __getitem__(self, index: int | slice) -> Pair | Pairs:
        return Pairs(self._pairs[index]) if isinstance(index, slice) else self._pairs[index]

    def __len__(self) -> int:
        return len(self._pairs)

    def __add__(self, other: Iterable[Pair]) -> Pairs:
        return Pairs([*self, *other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pairs) and self._pairs == other._pairs

    def __repr__(self) -> str:
        skipped = "".join(f"; {count} skipped ({why})" for why, count in self.skipped.items())
        return pairs_from(len(self), len(self.by_document())) + skipped

    def where(self, keep: Callable[[Pair], bool]) -> Pairs:
        """The pairs that `keep` accepts."""
        return Pairs(filter(keep, self))

    def by_document(self) -> dict[str, list[Pair]]:
        """The pairs of each document, in order of first appearance."""
        groups: dict[str, list[Pair]] = {}
        for pair in self:
            groups.setdefault(pair.document_id, []).append(pair)
        return groups

    def articles(self) -> list[Article]:
        """Each document once, with its first clean summary."""
        check_texts(self, "List articles")
        groups = self.by_document().items()
        return [Article(name, first.document, first.summary) for name, (first, *_) in groups]

    def sample(self, size: int, documents: int | None = None) -> Pairs:
        """At most `size` pairs, spread evenly over attacks and over at most `documents` documents.

        The choice depends on the ids alone, never on a judge.
        """
        names = set(sorted(self.by_document(), key=digest)[:documents])
        left = sorted((p for p in self if p.document_id in names), key=lambda p: digest(p.id))
        attacks: Counter[str] = Counter()
        sources: Counter[str] = Counter()
        chosen: set[str] = set()
        while left and len(chosen) < size:
            pair = min(left, key=lambda p: (attacks[p.attack], sources[p.document_id]))
            left.remove(pair)
            chosen.add(pair.id)
            attacks[pair.attack] += 1
            sources[pair.document_id] += 1
        return self.where(lambda pair: pair.id in chosen)
