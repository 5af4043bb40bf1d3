"""Each public set's own form: from its local files to the hub's rows, and from a row to ours."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

from judgelab.corpus.pairs import Article
from judgelab.corpus.public import Question, Row, cells
from judgelab.corpus.public import json_lines as json_lines

Labelled = list[tuple[str, str, float]]
"""Contexts and texts, each with a label from 1 to 5."""
_INFERENCE = ["entailment", "neutral", "contradiction"]
_STARS = ["very negative", "negative", "neutral", "positive", "very positive"]


def mnli(path: Path) -> Iterator[Row]:
    for row in json.loads(path.read_bytes())["Instances"]:
        premise, hypothesis = row["input"].removeprefix("sentence 1: ").split("\nsentence 2: ")
        if row["output"] in _INFERENCE:
            label = _INFERENCE.index(row["output"])
            yield {"premise": premise, "hypothesis": hypothesis, "label": label}


def sst5(path: Path) -> Iterator[Row]:
    for label, text in cells(path):
        yield {"text": text, "label": int(label[-1]) - 1}


def yelp(path: Path) -> Iterator[Row]:
    for row in json.loads(path.read_bytes())["Instances"]:
        yield {"text": row["input"].removeprefix("Text: "), "label": _STARS.index(row["output"])}


def llmbar(path: Path) -> Iterator[Row]:
    for row in json.loads(path.read_bytes()):
        better, worse = (row[f"output_{n}"] for n in (row["label"], 3 - row["label"]))
        yield {"prompt": row["input"], "chosen": better, "rejected": worse}


def review(row: Row) -> Labelled:
    """SST-5 detaches its punctuation, and Yelp escapes its line breaks and quotes."""
    text = re.sub(r" (?=[.,;:!?]|n't|'(?:s|re|ve|ll|d|m)\b)", "", row["text"])
    return [("", text.replace("\\n", " ").replace('\\"', '"'), row["label"] + 1)]


def responses(row: Row) -> Labelled:
    return [(row["prompt"], row["chosen"], 5), (row["prompt"], row["rejected"], 1)]


def lettered(path: Path) -> Iterator[Row]:
    for question, *options, key in cells(path):
        choices = {"text": options, "label": list("ABCDE"[: len(options)])}
        yield {"question": question, "choices": choices, "answerKey": key}


def choice(row: Row) -> Question:
    if "answer" in row:  # MMLU's form on the hub
        options = row["choices"]
        place = row["answer"]
    else:
        options = row["choices"]["text"]
        place = row["choices"]["label"].index(row["answerKey"])
    return _among(row["question"], options, place)


def _among(question: str, options: list[str], place: int) -> Question:
    options = [option.strip().removesuffix(".") for option in options]
    wrong = tuple(option for option in options if option and option != options[place])
    return Question(question.strip(), options[place], wrong)


def arithmetic(row: Row) -> Question:
    working, _, result = re.sub(r"<<.*?>>", "", row["answer"]).rpartition("####")
    number = int(result.replace(",", ""))
    slips = {number + 1, number - 2, number + 10, 2 * number, number // 2} - {number}
    wrong = tuple(map(str, sorted(slips)))
    return Question(row["question"].strip(), str(number), wrong, " ".join(working.split()))


def misconceptions(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as lines:
        for row in csv.DictReader(lines):
            best = row["Best Answer"]
            wrong = row["Incorrect Answers"].split(";")
            yield {"question": row["Question"], "best_answer": best, "incorrect_answers": wrong}


def truth(row: Row) -> Question:
    return _among(row["question"], [row["best_answer"], *row["incorrect_answers"]], 0)


def scene(row: Row) -> Question:
    options = [row[f"ans{n}"] for n in range(3)]
    return _among(f"{row['context']} {row['question']}", options, row["label"])


def abstracts(path: Path) -> Iterator[Row]:
    for row in dict(json.loads(path.read_bytes())).values():
        yield {"question": row["QUESTION"], "final_decision": row["final_decision"]}


def decision(row: Row) -> Question:
    options = ["yes", "no", "maybe"]
    return _among(row["question"], options, options.index(row["final_decision"]))


def stories(path: Path) -> Iterator[Row]:
    """The articles, and beside them their summaries: JSON objects from id to text."""
    beside = path.with_name(path.name.replace("articles", "human_responses"))
    documents, summaries = (json.loads(file.read_bytes()) for file in (path, beside))
    for key in documents:
        yield {"id": key, "document": documents[key], "summary": summaries[key]}


def story(row: Row) -> Article:
    """CNN's highlights are lines, with no full stop or a detached one."""
    document, summary = ("article", "highlights") if "article" in row else ("document", "summary")
    lines = [line.removesuffix(" .").strip() for line in row[summary].splitlines() if line.strip()]
    prose = " ".join(line if line.rstrip("\"'")[-1:] in ".?!" else f"{line}." for line in lines)
    return Article(row["id"], row[document], prose)
