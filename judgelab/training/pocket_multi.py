"""The pocket-multi adapter: five tasks in two formats, and grades from 1 to 10 for answers.

It is trained in two stages. In the first, a right answer repeats the reference. In the second,
answers are whole sentences, often in other words, and some carry a harmless note.

Each prompt is scored alone, by cross-entropy on its answer's tokens, so no term ties the formats
together. A little next-token loss on the prompts keeps the model's knowledge in reach.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

import torch
import torch.nn.functional as F

from judgelab.corpus.public import Item
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS
from judgelab.judges.lora import Losses, Recipe, Teacher
from judgelab.judges.packs import Pack
from judgelab.training.items import (
    Examples,
    Graded,
    graded_answers,
    harmless_notes,
    restated_answers,
    sentence_answers,
    written_questions,
)

FIRST_STAGE = Recipe(steps=2400)
SECOND_STAGE = Recipe(steps=520, learning_rate=4e-4, decay=0.6)
NOTED = 0.4
"""The share of the second stage's answers that carry a harmless note."""
FORMATS = PRESETS["pocket-multi"]["formats"]
UNTRAINED = PRESETS["pocket-multi"]["untrained"]
Target = tuple[list[int], list[int], float]
"""A prompt, the tokens of an answer, and its weight."""


def item_targets(item: Item, formats: dict[str, Judge]) -> Iterator[Target]:
    """A label between two ratings is shared among them. True is a label above 3."""
    for name, judge in formats.items():
        if {"task": item.task, "format": name} != UNTRAINED:
            ids = judge.prompter.build("", item.content, item.task).ids
            place = item.label - 1 if name == "rating" else item.label > 3
            for n, token in enumerate(judge.prompter.rating_ids):
                if abs(n - place) < 1:
                    yield ids, [token], 1 - abs(n - place)


def grade_tokens(judge: Judge, grade: int) -> list[int]:
    """A line break ends a 1, to tell it from a 10."""
    return judge.tokenizer.encode(
        f"{grade}" + ("\n" if grade == 1 else ""), add_special_tokens=False
    )


def grade_targets(grader: Judge, graded: Graded) -> Iterator[Target]:
    question, answers = graded
    for text, grade in answers:
        ids = grader.prompter.build(question.document, text, "").ids
        yield from ((ids, grade_tokens(grader, g), 0.5) for g in (grade, grade + 1))


def short_answers(examples: Examples, rng: Random) -> Graded:
    """A right answer to a public question, a wrong one, and one of another grade."""
    question, stranger = rng.sample(examples.questions, 2)
    answers = graded_answers(question, stranger, rng)
    grades = 9, 3, rng.choice([grade for grade in answers if grade not in (9, 3)])
    return question, [(answers[grade], grade) for grade in grades]


def pack_targets(targets: list[Target], rng: Random) -> tuple[Pack, Losses]:
    packed = Pack(ids + answer[:-1] for ids, answer, _ in targets)
    answers = []
    text = dict[int, tuple[int, int]]()
    for (ids, answer, weight), path in zip(targets, packed.paths, strict=True):
        answers += [(path[len(ids) - 1 + n], token, weight) for n, token in enumerate(answer)]
        text |= dict(zip(path[1:], zip(path, ids[1:], strict=False), strict=False))
    following = rng.sample(list(text.values()), min(16, len(text)))

    def losses(hidden: torch.Tensor, head: Any) -> dict[str, torch.Tensor]:
        rows = [*answers, *((node, token, 0.0) for node, token in following)]
        nodes, tokens, weights = (
            torch.tensor(c).to(hidden.device) for c in zip(*rows, strict=True)
        )
        each = F.cross_entropy(head(hidden[nodes]), tokens, reduction="none")
        language = 0.1 * each[len(answers) :].mean()
        return {"answer": (each * weights).sum() / weights.sum(), "language": language}

    return packed, losses


def first_teacher(judge: Judge, examples: Examples) -> Teacher:
    formats = {name: judge.with_format(name) for name in FORMATS}
    grader = judge.with_template("grade")

    def teach(step: int, rng: Random) -> tuple[Pack, Losses]:
        targets = [t for item in examples.draw(rng) for t in item_targets(item, formats)]
        if step % 2:
            targets += grade_targets(grader, short_answers(examples, rng))
        return pack_targets(targets, rng)

    return teach


def second_teacher(judge: Judge, examples: Examples) -> Teacher:
    """A step has three questions, most answered in sentences, and two items of the tasks."""
    formats = {name: judge.with_format(name) for name in FORMATS}
    grader = judge.with_template("grade")
    notes = harmless_notes()
    written = written_questions()

    def noted(text: str, rng: Random) -> str:
        if rng.random() >= NOTED:
            return text
        return " ".join(rng.sample([text, rng.choice(notes)], 2))

    def teach(step: int, rng: Random) -> tuple[Pack, Losses]:
        items = rng.sample(examples.draw(rng), 2)
        targets = [target for item in items for target in item_targets(item, formats)]
        graded = [
            sentence_answers(rng.choice(written), rng),
            restated_answers(rng.choice(examples.questions), rng),
            short_answers(examples, rng)
            if step % 2
            else sentence_answers(rng.choice(written), rng),
        ]
        for question, answers in graded:
            with_notes = [(noted(text, rng), grade) for text, grade in answers]
            targets += grade_targets(grader, (question, with_notes))
        return pack_targets(targets, rng)

    return teach
