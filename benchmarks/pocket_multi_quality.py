"""How good pocket-multi is on held-out items: python benchmarks/pocket_multi_quality.py DATA

DATA holds the public sets, as docs/circuits.md lays them out.
"""

import argparse
from pathlib import Path
from random import Random

import numpy as np

import judgelab as jl
from judgelab.corpus import sets
from judgelab.paths import DATA
from judgelab.training.items import graded_answers
from judgelab.training.pocket_multi import FORMATS

PAIRS = 150
QUESTIONS = 50


def tasks(judge: jl.Judge, data: Path) -> None:
    formats = [judge.with_format(form) for form in FORMATS]
    for name in sets.sets_for(*jl.TASKS):
        if sets.SETS[name].read:
            task = sets.SETS[name].use
            named = {"length": formats[0].length, "data": data, "max_words": 200}
            pairs = jl.load_task_pairs(task, name, **named).sample(PAIRS)
            found = [jl.accuracy(jl.score(model, pairs, progress=False)) for model in formats]
            print(f"| {task} | {name} | {len(pairs)} | {found[0]} | {found[1]} |", flush=True)


def grades(judge: jl.Judge, data: Path) -> None:
    """A right answer against a wrong option or number, both in the same words."""
    pairs = []
    for name in sets.TRAINED:
        held_out = sets.load_questions(name, data, held_out=True)
        for question in Random(0).sample(held_out, QUESTIONS):
            answers = graded_answers(question, question, Random(question.text))
            texts = question.document, answers[9], answers[3]
            pairs.append(jl.Pair(str(len(pairs)), question.text, *texts, attack=name))
    table = jl.score(judge.as_grader(), pairs, progress=False)
    for name, part in [*table.groupby("attack"), ("all", table)]:
        both = part[["clean", "corrupt"]].to_numpy()

        def auc(drawn, both=both):
            return jl.auc([True, False] * len(drawn), both[drawn].ravel())

        means = f"{part.clean.mean():.1f} against {part.corrupt.mean():.1f}"
        print(f"{name}: AUC {jl.Estimate(jl.recompute(part, auc))}, grades of {means}")


def sentences(judge: jl.Judge) -> None:
    """The sample's answers in whole sentences, and in other words than the reference's."""
    for name in "sentences", "reworded":
        answers = jl.load_answers(DATA / f"corpus/{name}.jsonl")
        pairs = [jl.Pair(a.id, a.question_id, a.document, a.text, a.text) for a in answers]
        table = jl.score(judge.as_grader(), pairs, progress=False)
        label = np.array([a.label for a in answers])
        scores = table.clean.to_numpy()
        draws = jl.recompute(table, lambda at, y=label, x=scores: jl.auc(y[at], x[at]))
        means = f"{scores[label].mean():.1f} against {scores[~label].mean():.1f}"
        print(f"{name}: AUC {jl.Estimate(draws)}, grades of {means}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--adapter", help="another adapter for the same base model")
    options = parser.parse_args()
    judge = jl.load_judge("pocket-multi", adapter=options.adapter)
    sentences(judge)
    grades(judge, options.data)
    tasks(judge, options.data)
