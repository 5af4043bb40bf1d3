"""Cloze facts, to measure what a judge knows apart from judging."""

from dataclasses import dataclass
from pathlib import Path

from judgelab.corpus.columns import Layout, open_table
from judgelab.paths import DATA

LAYOUT = Layout(("question", "fact", "topic"), (("question",), ("fact",)))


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
    table, facts = open_table(path, LAYOUT), []
    for row, text in table.texts():
        if not (text["question"] and text["fact"]):
            raise table.refuse(row, "lacks a prompt or an answer")
        facts.append(
            Fact(f"{path.stem}/{row.number}", text["topic"], text["question"], text["fact"])
        )
    table.tell_unused()
    return facts
