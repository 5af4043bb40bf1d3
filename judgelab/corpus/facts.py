"""Cloze facts, to measure what a judge knows apart from judging."""

from dataclasses import dataclass
from pathlib import Path

from judgelab.corpus.records import Layout, read_texts
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

LAYOUT = Layout(
    {
        "prompt": ("prompt",),
        "answer": ("answer", "attribute", "target"),
        "topic": ("topic", "relation_id"),
    },
    ("prompt", "answer"),
)


@dataclass(frozen=True)
class Fact:
    """`answer` follows `prompt` after a space."""

    id: str
    topic: str
    prompt: str
    answer: str


def load_facts(source: str | Path | None = None) -> list[Fact]:
    """The 400 sample facts, or those of a file with the columns `prompt` and `answer`."""
    path = Path(source or DATA / "corpus/facts.jsonl").expanduser()
    facts = []
    for number, row in enumerate(read_texts(path, LAYOUT), 1):
        if not (row["prompt"] and row["answer"]):
            raise JudgelabError(f"Row {number} of {path.name} lacks a prompt or an answer. Add it.")
        facts.append(Fact(f"{path.stem}/{number}", row["topic"], row["prompt"], row["answer"]))
    return facts
