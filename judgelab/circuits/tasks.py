"""Judging tasks: labelled items, and pairs of a good and a bad one of equal length."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from judgelab.corpus.columns import open_table
from judgelab.corpus.layouts import Needs
from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.corpus.public import TASKS, Item, task_named
from judgelab.corpus.sets import SETS, load_items, sets_for
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

GOOD = 4
"""The lowest good label of a public set, from 1 to 5."""
BAD = 2
"""Its highest bad one."""


@dataclass(frozen=True)
class TaskPair(Pair):
    """`summary` is the good item's content and `corrupted` the bad one's, each with its context.

    `attack` and `criterion` are the task.
    """

    labels: tuple[float, float] = (5, 1)

    @classmethod
    def of(cls, good: Item, bad: Item, name: str = "") -> TaskPair:
        document = f"{good.task}-{digest(good.document)}"
        texts = (good.content, bad.content)
        labels = (good.label, bad.label)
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


NEEDS = Needs(
    ("document", "question", "good", "bad", "good_label", "bad_label"), (("good",), ("bad",))
)


def load_task_pairs(
    task: str,
    source: str | Path | None = None,
    *,
    length: Callable[[Item], int] | None = None,
    data: str | Path | None = None,
    held_out: bool = True,
    max_words: int | None = None,
) -> Pairs:
    """Pairs of a good and a bad text. `source` is a public set, a file, or None for the sample.

    Give `length=judge.length` to get pairs of equal length in that judge's tokens. Without it, a
    file's pairs are all kept, and a public set's items are matched by their number of words.
    `data`, `held_out` and `max_words` are as in `load_pairs`.
    """
    task = task_named(task)
    name = str(source).strip().lower()

    def is_short(item: Item) -> bool:
        return not max_words or len(item.content.split()) <= max_words

    if name in SETS:
        if SETS[name].use != task:
            own = " or ".join(sets_for(task))
            raise JudgelabError(f"{name} is a set for {SETS[name].use}. For {task}, use {own}.")
        items = load_items(name, data, held_out=held_out)
        short = list(filter(is_short, items))
        pairs = match(short, length or (lambda item: len(item.content.split())))
        long = Counter({f"an item has over {max_words} words": len(items) - len(short)})
        return Pairs(pairs, long + Counter(pairs.skipped))

    path = Path(source or DATA / f"corpus/tasks/{task}.jsonl").expanduser()
    found = []
    skipped = Counter[str]()
    texts = DisjointSet()
    table = open_table(path, NEEDS)
    table.tell_unused()
    for row, text in table.texts():
        labels = _labels(text, f"Row {row.number} of {path.name}")
        context = "\n".join(filter(None, (text["document"], text["question"])))
        good, bad = (Item(task, context, text[side], labels[side]) for side in labels)
        if good.context and "context" not in TASKS[task]:
            raise JudgelabError(
                f"{path.name} has a context, and {task} takes none. Name the file's own task, in "
                "a notebook's first cell or under [circuits] in a profile."
            )
        if not (good.text and bad.text):
            skipped["a text is missing"] += 1
        elif good.text == bad.text:
            skipped["the texts are the same"] += 1
        elif not (is_short(good) and is_short(bad)):
            skipped[f"over {max_words} words"] += 1
        elif length and length(good) != length(bad):
            skipped["the texts differ in length"] += 1
        else:
            found.append((TaskPair.of(good, bad, f"{task}/{row.number}"), good.document))
            texts.add(good.document)
            texts.add(bad.document)
            texts.merge(good.document, bad.document)
    # Rows that share a text are one document, so that no split can part them.
    first: dict[str, str] = {}
    named = (replace(p, document_id=first.setdefault(texts[d], p.document_id)) for p, d in found)
    return Pairs(named, skipped)


def _labels(row: dict[str, str], where: str) -> dict[str, float]:
    try:
        good, bad = (
            float(row[name].replace(",", ".") or usual)
            for name, usual in (("good_label", 5), ("bad_label", 1))
        )
        if 1 <= bad < good <= 5:
            return {"good": good, "bad": bad}
    except ValueError:
        pass
    raise JudgelabError(f"{where} needs labels from 1 to 5, with the good one higher. Fix them.")
