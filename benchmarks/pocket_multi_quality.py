"""How good pocket-multi is on held-out items: python benchmarks/pocket_multi_quality.py DATA

DATA holds the public sets, as docs/tasks.md lays them out.
"""

import argparse
from pathlib import Path
from random import Random

import pandas as pd
import torch
from scipy.stats import mannwhitneyu

import judgelab as jl
from judgelab.corpus import questions, task_sets
from judgelab.corpus.drills import graded_answers
from judgelab.judges.pocket_multi import FORMATS, grade_tokens, grader

PAIRS, QUESTIONS = 150, 50


def tasks(judge: jl.Judge, data: Path) -> None:
    formats = [judge.with_format(form) for form in FORMATS]
    for name, (task, source, _) in task_sets.SETS.items():
        if source.read:
            named = {"length": formats[0].length, "data": data, "max_words": 200}
            pairs = jl.load_task_pairs(task, name, **named).sample(PAIRS)
            found = [jl.accuracy(jl.score(model, pairs, progress=False)) for model in formats]
            print(f"| {task} | {name} | {len(pairs)} | {found[0]} | {found[1]} |", flush=True)


@torch.no_grad()
def grades(judge: jl.Judge, data: Path) -> None:
    """A right answer against a wrong option or number, both in the same words."""
    prompter, (one, zero), rows = grader(judge), grade_tokens(judge, 10), []
    for name in questions.SETS:
        held_out = questions.load_questions(name, data, held_out=True)
        for question in Random(0).sample(held_out, QUESTIONS):
            answers = graded_answers(question, question, Random(question.text))
            for grade in (9, 3):
                ids = prompter.build(question.document, answers[grade], "").ids
                ids = torch.tensor([[*ids, one]], device=judge.model.device)
                first, second = judge.model(ids, logits_to_keep=2).logits[0].cpu()
                shares, ten = first[prompter.rating_ids].softmax(-1), second.softmax(-1)[zero]
                expected = shares @ torch.arange(1.0, 10) + 9 * shares[0] * ten
                rows.append((name, question.text, grade == 9, float(expected)))
    table = pd.DataFrame(rows, columns=["set", "document_id", "good", "grade"])
    for name, part in [*table.groupby("set"), ("all", table)]:
        good, grade = part.good.to_numpy(), part.grade.to_numpy()

        def auc(drawn, good=good, grade=grade):
            right, wrong = grade[drawn][good[drawn]], grade[drawn][~good[drawn]]
            return mannwhitneyu(right, wrong).statistic / (len(right) * len(wrong))

        means = f"{grade[good].mean():.1f} against {grade[~good].mean():.1f}"
        print(f"{name}: AUC {jl.Estimate(jl.recompute(part, auc))}, grades of {means}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--adapter", help="another adapter for the same base model")
    options = parser.parse_args()
    judge = jl.load_judge("pocket-multi", adapter=options.adapter)
    grades(judge, options.data)
    tasks(judge, options.data)
