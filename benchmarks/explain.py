"""How often `explain` puts an edited word first, or among the first three, of a detected error.

python benchmarks/explain.py DATA, where DATA holds bump/task1_dataset.json. The method was chosen
on the other half of the sample articles, and on BUMP's first 33 articles.
"""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

import judgelab as jl

TUNING_ARTICLES = 33
SHORTEST = 20


def report(judge: jl.Judge, pairs: jl.Pairs) -> None:
    rows = []
    for group in pairs.by_document().values():
        for pair, outcome in zip(group, jl.emitted(judge, group).outcome, strict=True):
            if outcome != "detected":
                continue
            words = jl.explain(judge, pair.document, pair.corrupted, pair.criterion)
            edited = pd.Series(False, words.index)
            for start, end in (edit.corrupt for edit in pair.edits):
                touches = start == end  # a deletion counts for the words beside it
                edited |= (words.start < end + touches) & (words.end > start - touches)
            rank = words.effect.rank(method="max")[edited].min()
            rows.append((pair.document_id, rank, edited.mean()))
    found = pd.DataFrame(rows, columns=["document_id", "rank", "chance"])
    first, three = (jl.share(found, found["rank"] <= most) for most in (1, 3))
    print(f"{judge.name} detects {len(found)} of {pairs!r}.")
    print(
        f"First: {first}, where chance is {found.chance.mean():.0%}. In the first three: {three}."
    )


if __name__ == "__main__":
    sample = jl.load_pairs()
    half = list(sample.by_document())[1::2]
    bump = jl.load_pairs(Path(sys.argv[1], "bump/task1_dataset.json"))
    articles = list(bump.by_document().values())[TUNING_ARTICLES:]
    articles = sorted(articles, key=lambda group: len(group[0].document))[:SHORTEST]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("JUDGELAB_PREFIXES", folder)  # each article is read once
        report(
            jl.load_judge("pocket"), sample.where(lambda pair: pair.document_id in half).sample(240)
        )
        report(
            jl.load_judge("pocket-large"), jl.Pairs(pair for group in articles for pair in group)
        )
