"""Judging tasks: labelled items, and pairs of a good and a bad one of equal length."""

from __future__ import annotations

import tomllib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

TASKS: dict[str, dict[str, str]] = tomllib.loads((DATA / "tasks.toml").read_text(encoding="utf-8"))
GOOD, BAD = 4, 2
"""Of a public set's labels, from 1 to 5: the lowest that is good, and the highest that is bad."""


def task_named(name: str) -> str:
    if (task := str(name).strip().lower()) not in TASKS:
        raise JudgelabError(f"Unknown task {name!r}. Use one of {', '.join(TASKS)}.")
    return task


@dataclass(frozen=True)
class Item:
    """A text to judge, with its label from 1 (worst) to 5 (best)."""

    task: str
    context: str
    text: str
    label: float

    @property
    def content(self) -> str:
        """What goes into the prompt."""
        heads = TASKS[self.task]
        context = f"{heads['context']}: {self.context}\n" if self.context else ""
        return f"{context}{heads['text']}: {self.text}"

    @property
    def document(self) -> str:
        """What items that must not be split have in common."""
        return self.context or self.text


@dataclass(frozen=True)
class TaskPair(Pair):
    """`summary` is the good item's content and `corrupted` the bad one's, each with its context.

    `attack` and `criterion` are the task.
    """

    labels: tuple[float, float] = (5, 1)

    @classmethod
    def of(cls, good: Item, bad: Item, name: str = "") -> TaskPair:
        document = f"{good.task}-{digest(good.document)}"
        texts, labels = (good.content, bad.content), (good.label, bad.label)
        return cls(name or document, document, "", *texts, good.task, good.task, labels)


def match(items: Iterable[Item], length: Callable[[Item], int]) -> Pairs:
    """Pair good items with bad ones of their length. No text is changed, and no context reused.

    Items with the same context are paired first, then those that lie nearest in the set, which in
    CoLA are often one sentence's variants.
    """
    items = list(items)
    by_length: dict[int, list[tuple[int, Item]]] = defaultdict(list)
    for place, item in enumerate(items):
        if not BAD < item.label < GOOD:
            by_length[length(item)].append((place, item))
    candidates = sorted(
        (good.context != bad.context, abs(i - j), i, j)
        for group in by_length.values()
        for i, good in group
        if good.label >= GOOD
        for j, bad in group
        if bad.label <= BAD and bad.content != good.content
    )
    used: set[str] = set()
    pairs = []
    for *_, i, j in candidates:
        if used.isdisjoint(documents := {items[i].document, items[j].document}):
            used |= documents
            pairs.append(TaskPair.of(items[i], items[j]))
    clear = sum(map(len, by_length.values()))
    skipped = {
        "an item's label is middling": len(items) - clear,
        "an item has no partner of its length": clear - 2 * len(pairs),
    }
    return Pairs(pairs, +Counter(skipped))
