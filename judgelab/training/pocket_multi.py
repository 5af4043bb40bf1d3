"""The pocket-multi adapter: five tasks in two formats, and grades from 1 to 10 for answers.

Each prompt is scored alone, by cross-entropy on its answer's tokens, so no term ties the formats
together. A little next-token loss on the prompts keeps the model's knowledge in reach.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

import torch
import torch.nn.functional as F

from judgelab.corpus.public import Item, Question
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS
from judgelab.judges.prompts import Prompter
from judgelab.training.items import Drills, graded_answers
from judgelab.training.lora import Losses, Pack, Recipe, Teacher

RECIPE = Recipe(steps=2400)
FORMATS = PRESETS["pocket-multi"]["formats"]
UNTRAINED = PRESETS["pocket-multi"]["untrained"]
Target = tuple[list[int], list[int], float]
"""A prompt, the tokens of an answer, and its weight."""


def item_targets(item: Item, prompters: dict[str, Prompter]) -> Iterator[Target]:
    """A label between two ratings is shared among them. True is a label above 3."""
    for name, prompter in prompters.items():
        if {"task": item.task, "format": name} != UNTRAINED:
            ids = prompter.build("", item.content, item.task).ids
            place = item.label - 1 if name == "rating" else item.label > 3
            for n, token in enumerate(prompter.rating_ids):
                if abs(n - place) < 1:
                    yield ids, [token], 1 - abs(n - place)


def grade_tokens(judge: Judge, grade: int) -> list[int]:
    """A line break ends a 1, to tell it from a 10."""
    return judge.tokenizer.encode(
        f"{grade}" + ("\n" if grade == 1 else ""), add_special_tokens=False
    )


def teacher(judge: Judge, drills: Drills) -> Teacher:
    prompters, grading = (
        {name: judge.with_format(name).prompter for name in FORMATS},
        judge.with_template("grade").prompter,
    )

    def grade_targets(question: Question, stranger: Question, rng: Random) -> Iterator[Target]:
        answers = graded_answers(question, stranger, rng)
        for grade in (9, 3, rng.choice([grade for grade in answers if grade not in (9, 3)])):
            ids = grading.build(question.document, answers[grade], "").ids
            yield from ((ids, grade_tokens(judge, g), 0.5) for g in (grade, grade + 1))

    def teach(step: int, rng: Random) -> tuple[Pack, Losses]:
        targets = [t for item in drills.draw(rng) for t in item_targets(item, prompters)]
        if step % 2:
            question, stranger = rng.sample(drills.questions, 2)
            targets += grade_targets(question, stranger, rng)
        packed = Pack(ids + answer[:-1] for ids, answer, _ in targets)
        answers, text = [], dict[int, tuple[int, int]]()
        for (ids, answer, weight), path in zip(targets, packed.paths, strict=True):
            answers += [(path[len(ids) - 1 + n], token, weight) for n, token in enumerate(answer)]
            text |= dict(zip(path[1:], zip(path, ids[1:], strict=False), strict=False))
        following = rng.sample(list(text.values()), min(16, len(text)))

        def losses(hidden: torch.Tensor, head: Any, probe: Any) -> dict[str, torch.Tensor]:
            rows = [*answers, *((node, token, 0.0) for node, token in following)]
            nodes, tokens, weights = (
                torch.tensor(c).to(hidden.device) for c in zip(*rows, strict=True)
            )
            each = F.cross_entropy(head(hidden[nodes]).float(), tokens, reduction="none")
            language = 0.1 * each[len(answers) :].mean()
            return {"answer": (each * weights).sum() / weights.sum(), "language": language}

        return packed, losses

    return teach
