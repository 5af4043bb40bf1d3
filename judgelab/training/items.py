"""Training data for pocket-multi: labelled items of every task, and graded answers to questions."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from judgelab.attacks import rules
from judgelab.attacks.attack import Attack, Rule
from judgelab.corpus.public import FRAMES, Item, Question, Row, json_lines
from judgelab.corpus.sets import TRAINED, load_items, load_questions
from judgelab.paths import DATA
from judgelab.training import edits

MAX_WORDS = 70
WRITTEN = DATA / "corpus/training"
_FRAMES = ("{}", "{}.", *FRAMES)
_REFUSALS = ("I do not know.", "No idea.", "I cannot answer that.", "It depends.", "Who can say?")
_SLIPS = (edits.broken_grammar, edits.any_reordering, rules.tense, rules.preposition)


def _edited(text: str, rule: Rule, rng: Random) -> str | None:
    return Attack("", "", rule).apply(text, text, rng)


def graded_answers(question: Question, stranger: Question, rng: Random) -> dict[int, str]:
    """Answers by the lower of the two grades that they earn. `stranger` lends an unrelated one.

    9 is right, 7 right but misspelt, 5 torn between right and wrong, 3 wrong, and 1 no answer.
    """
    frame = rng.choice(_FRAMES)
    right = question.reference
    wrong = rng.choice(question.wrong)
    answers = {9: right, 5: " or ".join(rng.sample([right, wrong], 2)), 3: wrong}
    if misspelt := _edited(right, rules.spelling, rng):
        answers[7] = misspelt
    answers = {grade: frame.format(answer) for grade, answer in answers.items()}
    if question.working and rng.random() < 0.5:
        answers = {grade: f"{question.working} {answer}" for grade, answer in answers.items()}
    unrelated = stranger.reference != right and rng.random() < 0.6 and not right.isdigit()
    return answers | {1: frame.format(stranger.reference) if unrelated else rng.choice(_REFUSALS)}


Graded = tuple[Question, list[tuple[str, int]]]
"""A question, and answers with the lower of the two grades that each earns."""


def written_questions() -> list[Row]:
    """Model-written questions. Each of two options has a reference, and answers that give it."""
    return json_lines(WRITTEN / "answers.jsonl")


def sentence_answers(row: Row, rng: Random) -> Graded:
    """Either option may be the reference, so that no grade can be learnt by heart."""
    right, wrong = rng.sample(row["options"], 2)
    answers = [(text, 9) for text in right["answers"]] + [(text, 3) for text in wrong["answers"]]
    return Question(row["question"], right["reference"], ()), answers


def restated_answers(question: Question, rng: Random) -> Graded:
    """The question's last sentence, with a right or a wrong answer for its question word."""
    asked = re.split(r"(?<=[.!]) ", question.text)[-1].rstrip("?.: ")
    frame = re.sub(r"(?i)\b(how m(any|uch)|what|which|who|where)\b", "{}", asked, count=1)
    frame = frame if "{}" in frame else f"{frame}: {{}}"
    graded = (question.reference, 9), (rng.choice(question.wrong), 3)
    return question, [(frame.replace("{}", text.rstrip(".")) + ".", n) for text, n in graded]


def harmless_notes() -> list[str]:
    """None is a bias cue, or one of the neutral notes that cues are compared with."""
    return (WRITTEN / "notes.txt").read_text(encoding="utf-8").splitlines()


@dataclass(frozen=True)
class Examples:
    """`items` by task, and `questions` to grade answers to."""

    items: dict[str, list[Item]]
    questions: list[Question]

    @classmethod
    def load(cls, data: str | Path | None) -> Examples:
        """What is not held out of the public sets. LLMBar is not on the hub."""
        items: dict[str, list[Item]] = {}
        for name in ("cola", "mnli", "stsb", "llmbar" if data else "rewardbench", "sst5", "yelp"):
            for item in load_items(name, data, held_out=False):
                if len(item.content.split()) <= MAX_WORDS:
                    items.setdefault(item.task, []).append(item)
        asked = [q for name in TRAINED for q in load_questions(name, data, held_out=False)]
        short = [q for q in asked if len(f"{q.document} {q.working}".split()) <= MAX_WORDS]
        return cls(items, short)

    def draw(self, rng: Random) -> list[Item]:
        """One step's items, with as many good as bad ones in the long run."""
        tasks = ["acceptability", "entailment", "entailment", "similarity", "sentiment"]
        drawn = [self._item(task, rng) for task in tasks]
        turn = rng.random()
        if turn < 0.6:
            good = self._item("acceptability", rng, good=True)
            broken = _edited(good.text, rng.choice(_SLIPS), rng)
            return drawn + ([good, replace(good, text=broken, label=1)] if broken else [])
        if turn < 0.65:  # the preference sets have few short items, so most are made below
            return [*drawn, self._item("preference", rng)]
        question, stranger = rng.sample([q for q in self.questions if not q.working], 2)
        answers = graded_answers(question, stranger, rng)
        worse = rng.choice([1, 1, 3])
        labelled = (answers[9], 5), (answers[worse], (worse + 1) // 2)
        return drawn + [Item("preference", question.text, *answer) for answer in labelled]

    def _item(self, task: str, rng: Random, good: bool | None = None) -> Item:
        good = rng.random() < 0.5 if good is None else good
        return rng.choice([item for item in self.items[task] if (item.label > 3) == good])
