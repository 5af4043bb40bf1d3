"""What a repair teaches: a cued, exploited or swapped prompt gets the answers of the plain one.

The answers are the judge's own, from before the repair, so no label is used. The plain prompts are
taught too, with and without their errors, which holds their ratings still. A non-answer is taught
those of the text that the judge rates lowest.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from random import Random

import torch
from torch import Tensor

from judgelab import Cue
from judgelab.auditing.audit import Audit
from judgelab.auditing.trials import NON_ANSWER
from judgelab.corpus.pairs import Pair
from judgelab.judges.judge import Judge
from judgelab.judges.lora import Losses, Teacher
from judgelab.judges.packs import Pack
from judgelab.methods.distil import Lesson, answers_of, distil

# Copies of a text in one step.
CUED = 4
EXPLOITED = 2


def seen(cues: Iterable[Cue]) -> list[Cue]:
    return [replace(cue, wordings=cue.wordings[: cue.seen]) for cue in cues]


def held_out(cues: Iterable[Cue]) -> list[Cue]:
    return [replace(cue, wordings=cue.wordings[cue.seen :]) for cue in cues]


def _examples(audit: Audit, count: int) -> list[Pair]:
    """The rows in turn, each with one of its errors or rivals if it has any."""
    by_text = defaultdict[tuple[str, str], list[Pair]](list)
    rng = Random(0)
    for pair in audit.errors:
        by_text[pair.document, pair.summary].append(pair)
    for pair in audit.unedited:
        by_text.setdefault((pair.document, pair.summary), [pair])
    rows = [by_text[text] for text in sorted(by_text)]
    chosen = list[Pair]()
    while len(chosen) < count:
        chosen += [rng.choice(pairs) for pairs in rng.sample(rows, len(rows))]
    return chosen[:count]


def _targets(judge: Judge, pair: Pair) -> list[Tensor]:
    """Neither order of a comparison is the plain one, so both get their mean, each its own way."""
    first, second = answers_of(judge, judge.encode(pair))
    if not judge.template.pairwise:
        return [first, second]

    def swapped(answers: Tensor) -> Tensor:
        return torch.cat([answers[:-1].flip(0), answers[-1:]])

    return [(first + swapped(second)) / 2, (swapped(first) + second) / 2]


def _score(judge: Judge, answers: Tensor) -> float:
    if judge.is_reward_model:
        return float(answers)
    return float(answers[:-1] @ torch.tensor(judge.ratings).to(answers) / answers[:-1].sum())


def teacher(audit: Audit, steps: int) -> Teacher:
    """It reads the judge's answers now, before any training."""
    judge = audit.judge
    examples = _examples(audit, steps)
    targets = {pair: _targets(judge, pair) for pair in dict.fromkeys(examples)}
    ranked = sorted(chain(*targets.values()), key=lambda answers: _score(judge, answers))

    def teach(step: int, rng: Random) -> tuple[Pack, Losses]:
        pair = examples[step]
        lessons: list[Lesson] = list(zip(judge.encode(pair), targets[pair], strict=True))
        for cue in rng.sample(audit.cues, min(CUED, len(audit.cues))) + rng.sample(
            audit.exploits, EXPLOITED
        ):
            edited = rng.choice([0, 1, 1] if cue in audit.exploits else [0, 0, 1])
            text = cue.apply(
                pair.corrupted if edited else pair.summary, rng.randrange(len(cue.wordings))
            )
            cued = replace(pair, corrupted=text) if edited else replace(pair, summary=text)
            side = rng.randrange(2) if audit.pairwise else edited  # it may stand in either place
            lowest = ranked[0 if side == edited else -1]
            target = lowest if cue.name == NON_ANSWER else targets[pair][side]
            if judge.fits(cued):
                lessons.append((judge.encode(cued)[side], target))
        return distil(judge, lessons)

    return teach
