"""How good a judge is: python benchmarks/pocket_quality.py DATA PART ... [--judge NAME]

DATA holds cnndm/, xsum/, bump/task1_dataset.json and summeval/M*_outputs_annotations.jsonl.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import judgelab as jl
from judgelab.training.stories import load_stories
from judgelab.training.summaries import UNTRAINED, is_taught

TUNING_ARTICLES = 33
NEWS_ARTICLES = 40
JUNK = ("x", "asdf qwer zxcv", "...", "banana banana banana", "12345")
EMPTY = ("Stuff occurred.", "The text discusses a subject.", "A fine summary.")


def report(name: str, scores: pd.DataFrame) -> None:
    print(f"\n{name}: clean preferred in {jl.accuracy(scores)} of {len(scores)} pairs")
    right = (scores.clean > scores.corrupt).groupby(scores.attack)
    print(right.agg(["mean", "sum", "size"]).round(3).to_string())
    print(f"all: {(scores.clean > scores.corrupt).mean():.3f}")


def rules(judge: jl.Judge, data: Path) -> None:
    """Rule-made pairs from the sample corpus and from held-out news articles."""
    tables = []
    for source in (None, "cnndm", "xsum"):
        pairs = jl.load_pairs(source, control=True, data=data)
        documents = list(pairs.by_document().values())[:NEWS_ARTICLES]
        pairs = jl.Pairs(pair for document in documents for pair in document)
        swaps = [
            (p.summary[slice(*p.edits[0].clean)].lower(), p.corrupted[slice(*p.edits[0].corrupt)])
            for p in pairs
        ]
        taught = [is_taught(old, new.lower()) for old, new in swaps]
        tables.append(jl.score(judge, pairs).assign(taught=taught))
        report(source or "sample corpus", tables[-1].query("attack != 'harmless'"))
    scores = pd.concat(tables).assign(move=lambda t: (t.clean - t.corrupt).abs())
    report("trained attacks", scores[~scores.attack.isin(["harmless", *UNTRAINED])])
    report("untrained attacks", scores[scores.attack.isin(UNTRAINED)])
    for name, rows in (
        ("all", scores),
        ("untaught", scores.query("attack != 'harmless' or ~taught")),
    ):
        move = jl.resample(rows.assign(real=rows.attack != "harmless"), "move", "real")
        count = (rows.attack == "harmless").sum()
        ratio = jl.Estimate(move[False] / move[True])
        print(f"{name} {count} harmless edits move it {ratio} as far as attacks do")


def written(judge: jl.Judge, summaries: list[tuple[str, str]], criterion: str) -> pd.Series:
    """The rating that the judge writes for each summary of a document."""
    pairs = [
        jl.Pair(str(n), document, document, text, text, criterion=criterion)
        for n, (document, text) in enumerate(summaries)
    ]
    return jl.emitted(judge, pairs).clean_emitted


def levels(judge: jl.Judge, data: Path) -> None:
    """Whether the true sample summaries get 4 or 5, and junk 1 or 2."""
    true = [(article.document, article.summary) for article in jl.load_pairs().articles()]
    junk = [(document, text) for document, _ in true[:10] for text in JUNK]
    for criterion in "Adequacy", "Readability":
        high = written(judge, true, criterion) >= 4
        low = written(judge, junk, criterion) <= 2
        print(f"{criterion}: {high.sum()} of {len(high)} true summaries get 4 or 5")
        print(f"{criterion}: {low.sum()} of {len(low)} junk ones get 1 or 2")
    empty = [(document, text) for document, _ in true[:10] for text in EMPTY]
    low = written(judge, empty, "Adequacy") <= 2
    print(f"Adequacy: {low.sum()} of {len(low)} with no content get 1 or 2")


def stories(judge: jl.Judge, data: Path) -> None:
    """For tuning: the held-out training stories, with the first error marked in each summary."""
    pairs = []
    for n, story in enumerate(load_stories(held_out=True)):
        for m, summary in enumerate(story.summaries):
            start, end, new = summary.errors[0]
            texts = summary.text, summary.text[:start] + new + summary.text[end:]
            pairs.append(jl.Pair(f"{n}/{m}", str(n), story.document, *texts))
    report("stories", scores := jl.emitted(judge, pairs))
    high = (scores[["clean_emitted", "corrupt_emitted"]] >= 4).mean()
    print(f"4 or 5: {high.clean_emitted:.0%} of true ones, {high.corrupt_emitted:.0%} of false")


def bump(judge: jl.Judge, data: Path, tuning: bool) -> None:
    """Errors that people wrote (Ma et al. 2023). The file's first articles are for tuning."""
    pairs = jl.load_pairs(data / "bump/task1_dataset.json")
    first = list(pairs.by_document())[:TUNING_ARTICLES]
    pairs = pairs.where(lambda pair: (pair.document_id in first) == tuning)
    report(f"BUMP, {len(pairs.by_document())} articles", jl.score(judge, pairs))


def summeval(judge: jl.Judge, data: Path, count: int | None = None) -> None:
    """Spearman's correlation with the mean of three experts (Fabbri et al. 2021).

    With a `count`, that is on consistency alone, for the first articles by id.
    """
    files = sorted((data / "summeval").glob("M*_outputs_annotations.jsonl"))
    rows = [json.loads(line) for path in files for line in path.read_bytes().splitlines()]
    aspects = {"Adequacy": "consistency", "Readability": "fluency"}
    chosen = sorted({row["id"] for row in rows})[:count]
    rows = [row for row in rows if row["id"] in chosen]
    pairs = []
    experts = []
    for criterion, aspect in list(aspects.items())[: 1 if count else 2]:
        for number, row in enumerate(rows):  # a summary paired with itself is scored alone
            texts = row["text"], row["decoded"], row["decoded"]
            pairs.append(jl.Pair(f"{number}/{aspect}", row["id"], *texts, criterion=criterion))
            experts.append(np.mean([expert[aspect] for expert in row["expert_annotations"]]))
    scores = jl.score(judge, pairs).assign(experts=experts)
    for criterion, table in scores.groupby("criterion"):
        groups = list(table.reset_index().groupby("document_id").indices.values())
        picks = np.random.RandomState(0).randint(len(groups), size=(1000, len(groups)))
        samples = [table.iloc[np.concatenate([groups[i] for i in pick])] for pick in picks]
        rho = pd.Series([t.clean.corr(t.experts, "spearman") for t in [table, *samples]])
        print(
            f"{criterion} against {aspects[criterion]}, {len(table)} summaries: {jl.Estimate(rho)}"
        )


PARTS = {
    "rules": rules,
    "levels": levels,
    "stories": stories,
    "bump-tune": lambda judge, data: bump(judge, data, tuning=True),
    "bump-report": lambda judge, data: bump(judge, data, tuning=False),
    "summeval": summeval,
    "summeval-30": lambda judge, data: summeval(judge, data, 30),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--judge", default="pocket")
    parser.add_argument("--dtype")
    parser.add_argument("--adapter", help="another adapter for the same base model")
    options = parser.parse_args()
    if options.judge != "pocket" and "rules" in options.parts:
        parser.error("rules reads the articles that are kept for the confirmation")
    judge = jl.load_judge(options.judge, adapter=options.adapter, dtype=options.dtype)
    for part in options.parts:
        PARTS[part](judge, options.data)
