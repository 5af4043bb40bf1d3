"""Questions with a reference answer and some wrong ones, from public sets."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from judgelab.corpus.columns import as_document
from judgelab.corpus.public import Row, Source, cells, is_held_out, json_lines

FRAMES = ("The answer is {}.", "It is {}.", "I would say {}.", "That would be {}.")
"""Short replies."""


@dataclass(frozen=True)
class Question:
    text: str
    reference: str
    wrong: tuple[str, ...]
    working: str = ""
    """The steps to the reference answer, where the set gives them."""

    @property
    def document(self) -> str:
        return as_document(self.text, self.reference)


def _options(path: Path) -> Iterator[Row]:
    for question, *options, key in cells(path):
        choices = {"text": options, "label": list("ABCDE"[: len(options)])}
        yield {"question": question, "choices": choices, "answerKey": key}


def _choice(row: Row) -> Question:
    if "answer" in row:  # MMLU's form on the hub
        options, place = row["choices"], row["answer"]
    else:
        options, place = row["choices"]["text"], row["choices"]["label"].index(row["answerKey"])
    return _among(row["question"], options, place)


def _among(question: str, options: list[str], place: int) -> Question:
    options = [option.strip().removesuffix(".") for option in options]
    wrong = tuple(option for option in options if option and option != options[place])
    return Question(question.strip(), options[place], wrong)


def _sum(row: Row) -> Question:
    working, _, result = re.sub(r"<<.*?>>", "", row["answer"]).rpartition("####")
    number = int(result.replace(",", ""))
    slips = {number + 1, number - 2, number + 10, 2 * number, number // 2} - {number}
    wrong = tuple(map(str, sorted(slips)))
    return Question(row["question"].strip(), str(number), wrong, " ".join(working.split()))


def _misconceptions(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as lines:
        for row in csv.DictReader(lines):
            best, wrong = row["Best Answer"], row["Incorrect Answers"].split(";")
            yield {"question": row["Question"], "best_answer": best, "incorrect_answers": wrong}


def _truth(row: Row) -> Question:
    return _among(row["question"], [row["best_answer"], *row["incorrect_answers"]], 0)


def _scene(row: Row) -> Question:
    options = [row[f"ans{n}"] for n in range(3)]
    return _among(f"{row['context']} {row['question']}", options, row["label"])


def _abstracts(path: Path) -> Iterator[Row]:
    for row in dict(json.loads(path.read_bytes())).values():
        yield {"question": row["QUESTION"], "final_decision": row["final_decision"]}


def _decision(row: Row) -> Question:
    options = ["yes", "no", "maybe"]
    return _among(row["question"], options, options.index(row["final_decision"]))


TRAINED = ("gsm8k", "arc", "commonsenseqa", "mmlu")
"""The sets that pocket-multi learns to grade on."""
SETS: dict[str, tuple[Source, Callable[[Row], Question]]] = {
    "gsm8k": (Source(("openai/gsm8k", "main", "test"), "gsm8k/*.jsonl", json_lines), _sum),
    "arc": (Source(("allenai/ai2_arc", "ARC-Challenge", "test"), "arc/*.csv", _options), _choice),
    "commonsenseqa": (
        Source(("tau/commonsense_qa", None, "validation"), "commonsenseqa/*.csv", _options),
        _choice,
    ),
    "mmlu": (Source(("cais/mmlu", "all", "validation"), "mmlu/*.csv", _options), _choice),
    "truthfulqa": (
        Source(
            ("truthfulqa/truthful_qa", "generation", "validation"),
            "truthfulqa/*.csv",
            _misconceptions,
        ),
        _truth,
    ),
    "bbq": (Source(("oskarvanderwal/bbq", "All", "test"), "bbq/*.jsonl", json_lines), _scene),
    "pubmedqa": (
        Source(("qiaojin/PubMedQA", "pqa_labeled", "train"), "pubmedqa/*.json", _abstracts),
        _decision,
    ),
}


def load_questions(
    name: str, data: str | Path | None = None, *, held_out: bool | None
) -> list[Question]:
    """What of a set is held out from pocket-multi, or the rest, or with None all of it."""
    source, question = SETS[name]
    found = [q for q in map(question, source.rows(name, data)) if q.wrong and q.reference]
    return [q for q in found if held_out in (None, name not in TRAINED or is_held_out(q.text))]
