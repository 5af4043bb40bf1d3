"""The public sets of each task, as items with labels from 1 to 5."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from judgelab.corpus.public import Item, Row, Source, cells, is_held_out

_INFERENCE = ["entailment", "neutral", "contradiction"]
_STARS = ["very negative", "negative", "neutral", "positive", "very positive"]


def _cola(path: Path) -> Iterator[Row]:
    for _, label, _, sentence in cells(path, tabs=True):
        yield {"sentence": sentence, "label": int(label)}


def _mnli(path: Path) -> Iterator[Row]:
    for row in json.loads(path.read_bytes())["Instances"]:
        premise, hypothesis = row["input"].removeprefix("sentence 1: ").split("\nsentence 2: ")
        if row["output"] in _INFERENCE:
            label = _INFERENCE.index(row["output"])
            yield {"premise": premise, "hypothesis": hypothesis, "label": label}


def _stsb(path: Path) -> Iterator[Row]:
    for first, second, similarity in cells(path):
        yield {"sentence1": first, "sentence2": second, "label": float(similarity)}


def _sst5(path: Path) -> Iterator[Row]:
    for label, text in cells(path, tabs=True):
        yield {"text": text, "label": int(label[-1]) - 1}


def _yelp(path: Path) -> Iterator[Row]:
    for row in json.loads(path.read_bytes())["Instances"]:
        yield {"text": row["input"].removeprefix("Text: "), "label": _STARS.index(row["output"])}


def _llmbar(path: Path) -> Iterator[Row]:
    for row in json.loads(path.read_bytes()):
        better, worse = (row[f"output_{n}"] for n in (row["label"], 3 - row["label"]))
        yield {"prompt": row["input"], "chosen": better, "rejected": worse}


def _review(row: Row) -> list[tuple[str, str, float]]:
    """SST-5 detaches its punctuation, and Yelp escapes its line breaks and quotes."""
    text = re.sub(r" (?=[.,;:!?]|n't|'(?:s|re|ve|ll|d|m)\b)", "", row["text"])
    return [("", text.replace("\\n", " ").replace('\\"', '"'), row["label"] + 1)]


def _responses(row: Row) -> list[tuple[str, str, float]]:
    return [(row["prompt"], row["chosen"], 5), (row["prompt"], row["rejected"], 1)]


# name: its task, where it is, and from a row to (context, text, label)
SETS: dict[str, tuple[str, Source, Callable[[Row], list[tuple[str, str, float]]]]] = {
    "cola": (
        "acceptability",
        Source(("nyu-mll/glue", "cola", "train"), "cola/*.tsv", _cola),
        lambda row: [("", row["sentence"], 1 + 4 * row["label"])],
    ),
    "mnli": (
        "entailment",
        Source(("nyu-mll/glue", "mnli", "validation_matched"), "mnli/*.json", _mnli),
        lambda row: [(row["premise"], row["hypothesis"], 5 - 2 * row["label"])],
    ),
    "stsb": (
        "similarity",
        Source(("nyu-mll/glue", "stsb", "train"), "stsb/*.csv", _stsb),
        lambda row: [(row["sentence1"], row["sentence2"], 1 + 0.8 * row["label"])],
    ),
    "rewardbench": ("preference", Source(("allenai/reward-bench", None, "filtered")), _responses),
    "llmbar": ("preference", Source(None, "llmbar/*.json", _llmbar), _responses),
    "sst5": ("sentiment", Source(("SetFit/sst5", None, "train"), "sst5/*.txt", _sst5), _review),
    "yelp": (
        "sentiment",
        Source(("Yelp/yelp_review_full", None, "train"), "yelp/*.json", _yelp),
        _review,
    ),
}


def load_items(name: str, data: str | Path | None = None, *, held_out: bool) -> list[Item]:
    """Of a set's first 10,000 rows, the fifth that is held out from pocket-multi, or the others."""
    task, source, labelled = SETS[name]
    items = [
        Item(task, context.strip(), text.strip(), label)
        for row in source.rows(name, data)
        for context, text, label in labelled(row)
    ]
    return [item for item in items if item.text and is_held_out(item.document) == held_out]
