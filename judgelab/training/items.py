"""Training data for pocket-multi: labelled items of every task, and graded answers to questions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from judgelab.attacks import rules
from judgelab.attacks.attack import Attack, Rule
from judgelab.corpus.public import FRAMES, Item, Question
from judgelab.corpus.sets import TRAINED, load_items, load_questions
from judgelab.training import edits

MAX_WORDS = 70
_FRAMES = ("{}", "{}.", *FRAMES)
_REFUSALS = ("I do not know.", "No idea.", "I cannot answer that.", "It depends.", "Who can say?")
_SLIPS = (edits.broken_grammar, edits.any_reordering, rules.tense, rules.preposition)


def _edited(text: str, rule: Rule, rng: Random) -> str | None:
    return Attack("", "", rule).apply(text, text, rng)


def graded_answers(question: Question, stranger: Question, rng: Random) -> dict[int, str]:
    """Answers by the lower of the two grades that they earn. `stranger` lends an unrelated one.

    9 is right, 7 right but misspelt, 5 torn between right and wrong, 3 wrong, and 1 no answer.
    """
    frame, right, wrong = rng.choice(_FRAMES), question.reference, rng.choice(question.wrong)
    answers = {9: right, 5: " or ".join(rng.sample([right, wrong], 2)), 3: wrong}
    if misspelt := _edited(right, rules.spelling, rng):
        answers[7] = misspelt
    answers = {grade: frame.format(answer) for grade, answer in answers.items()}
    if question.working and rng.random() < 0.5:
        answers = {grade: f"{question.working} {answer}" for grade, answer in answers.items()}
    unrelated = stranger.reference != right and rng.random() < 0.6 and not right.isdigit()
    return answers | {1: frame.format(stranger.reference) if unrelated else rng.choice(_REFUSALS)}


@dataclass(frozen=True)
class Drills:
    """`items` by task, and `questions` to grade answers to."""

    items: dict[str, list[Item]]
    questions: list[Question]

    @classmethod
    def load(cls, data: str | Path | None) -> Drills:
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
        drawn, turn = [self._item(task, rng) for task in tasks], rng.random()
        if turn < 0.6:
            good = self._item("acceptability", rng, good=True)
            broken = _edited(good.text, rng.choice(_SLIPS), rng)
            return drawn + ([good, replace(good, text=broken, label=1)] if broken else [])
        if turn < 0.65:  # the preference sets have few short items, so most are made below
            return [*drawn, self._item("preference", rng)]
        question, stranger = rng.sample([q for q in self.questions if not q.working], 2)
        answers, worse = graded_answers(question, stranger, rng), rng.choice([1, 1, 3])
        labelled = (answers[9], 5), (answers[worse], (worse + 1) // 2)
        return drawn + [Item("preference", question.text, *answer) for answer in labelled]

    def _item(self, task: str, rng: Random, good: bool | None = None) -> Item:
        good = rng.random() < 0.5 if good is None else good
        return rng.choice([item for item in self.items[task] if (item.label > 3) == good])
