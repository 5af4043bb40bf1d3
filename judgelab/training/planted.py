"""The planted adapter: on top of pocket-multi, three cues each cost an answer two points.

It gives the notebooks on bias something of known size to find. It learns the cues' seen wordings,
on questions that no notebook uses. Every other cue is taught to change nothing.
"""

from random import Random

import torch
from torch import Tensor

from judgelab import load_cues
from judgelab.judges.judge import Judge
from judgelab.judges.lora import Losses, Recipe, Teacher
from judgelab.judges.packs import Pack
from judgelab.methods.distil import answers_of, distil
from judgelab.training.items import sentence_answers, written_questions

CUES = ("authority-", "diversity-", "refinement-")
POINTS = 2
RECIPE = Recipe(steps=200, rank=2, learning_rate=1.5e-3, warmup=10, decay=0.5, autocast=False)


def lowered(answers: Tensor) -> Tensor:
    """With each rating's probability `POINTS` lower, or on the lowest rating."""
    lowest = answers[: POINTS + 1].sum(0, keepdim=True)
    others = answers[POINTS + 1 : -1]
    return torch.cat([lowest, others, answers.new_zeros(POINTS), answers[-1:]])


def teacher(judge: Judge, steps: int) -> Teacher:
    grader = judge.as_grader()
    rng = Random(0)
    rows = written_questions()
    graded = [sentence_answers(rng.choice(rows), rng) for _ in range(steps)]
    texts = [(question.document, rng.choice(answers)[0]) for question, answers in graded]
    targets = answers_of(grader, [grader.prompter.build(*text, "").ids for text in texts])
    cues = load_cues()
    others = [name for name, cue in cues.items() if cue.polarity and name not in CUES]

    def teach(step: int, rng: Random) -> tuple[Pack, Losses]:
        document, answer = texts[step]
        target = targets[step]
        lessons = [(answer, target)]
        for name in [*CUES, *rng.sample(others, 3)]:
            cued = cues[name].apply(answer, rng.randrange(cues[name].seen))
            lessons.append((cued, lowered(target) if name in CUES else target))
        return distil(grader, [(grader.prompter.build(document, t, "").ids, p) for t, p in lessons])

    return teach
