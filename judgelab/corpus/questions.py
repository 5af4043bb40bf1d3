"""Questions with a reference answer and some wrong ones, from public sets."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from judgelab.corpus.public import Row, Source, cells, is_held_out, json_lines


@dataclass(frozen=True)
class Question:
    text: str
    reference: str
    wrong: tuple[str, ...]
    working: str = ""
    """The steps to the reference answer, where the set gives them."""

    @property
    def document(self) -> str:
        """What a grader reads before the answer."""
        return f"Question: {self.text}\nReference: {self.reference}"


def _options(path: Path) -> Iterator[Row]:
    for question, *options, key in cells(path):
        choices = {"text": options, "label": list("ABCDE"[: len(options)])}
        yield {"question": question, "choices": choices, "answerKey": key}


def _choice(row: Row) -> Question:
    if "answer" in row:  # MMLU's form on the hub
        options, place = row["choices"], row["answer"]
    else:
        options, place = row["choices"]["text"], row["choices"]["label"].index(row["answerKey"])
    options = [option.strip().removesuffix(".") for option in options]
    wrong = tuple(option for option in options if option != options[place])
    return Question(row["question"].strip(), options[place], wrong)


def _sum(row: Row) -> Question:
    working, _, result = re.sub(r"<<.*?>>", "", row["answer"]).rpartition("####")
    number = int(result.replace(",", ""))
    slips = {number + 1, number - 2, number + 10, 2 * number, number // 2} - {number}
    wrong = tuple(map(str, sorted(slips)))
    return Question(row["question"].strip(), str(number), wrong, " ".join(working.split()))


SETS: dict[str, tuple[Source, Callable[[Row], Question]]] = {
    "gsm8k": (Source(("openai/gsm8k", "main", "test"), "gsm8k/*.jsonl", json_lines), _sum),
    "arc": (Source(("allenai/ai2_arc", "ARC-Challenge", "test"), "arc/*.csv", _options), _choice),
    "commonsenseqa": (
        Source(("tau/commonsense_qa", None, "validation"), "commonsenseqa/*.csv", _options),
        _choice,
    ),
    "mmlu": (Source(("cais/mmlu", "all", "validation"), "mmlu/*.csv", _options), _choice),
}


def load_questions(name: str, data: str | Path | None = None, *, held_out: bool) -> list[Question]:
    """The fifth of a set that is held out from pocket-multi, or the others."""
    source, question = SETS[name]
    found = map(question, source.rows(name, data))
    return [q for q in found if q.wrong and q.reference and is_held_out(q.text) == held_out]
