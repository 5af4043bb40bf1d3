"""How good a judge is: python benchmarks/pocket_quality.py DATA PART ... [--adapter FOLDER]

DATA holds cnndm/, xsum/, bump/task1_dataset.json and summeval/M*_outputs_annotations.jsonl.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import judgelab as jl
from judgelab.training.summaries import is_taught

TUNING_ARTICLES = 33
NEWS_ARTICLES = 40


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
    report("all three", scores.query("attack != 'harmless'"))
    for name, rows in (
        ("all", scores),
        ("untaught", scores.query("attack != 'harmless' or ~taught")),
    ):
        move = jl.resample(rows.assign(real=rows.attack != "harmless"), "move", "real")
        count, ratio = (rows.attack == "harmless").sum(), jl.Estimate(move[False] / move[True])
        print(f"{name} {count} harmless edits move it {ratio} as far as attacks do")


def bump(judge: jl.Judge, data: Path, tuning: bool) -> None:
    """Errors that people wrote (Ma et al. 2023). The file's first articles are for tuning."""
    pairs = jl.load_pairs(data / "bump/task1_dataset.json")
    first = list(pairs.by_document())[:TUNING_ARTICLES]
    pairs = pairs.where(lambda pair: (pair.document_id in first) == tuning)
    report(f"BUMP, {len(pairs.by_document())} articles", jl.score(judge, pairs))


def summeval(judge: jl.Judge, data: Path) -> None:
    """Spearman's correlation with the mean of three experts (Fabbri et al. 2021)."""
    files = sorted((data / "summeval").glob("M*_outputs_annotations.jsonl"))
    rows = [json.loads(line) for path in files for line in path.read_bytes().splitlines()]
    aspects = {"Adequacy": "consistency", "Readability": "fluency"}
    pairs, experts = [], []
    for criterion, aspect in aspects.items():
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
    "bump-tune": lambda judge, data: bump(judge, data, tuning=True),
    "bump-report": lambda judge, data: bump(judge, data, tuning=False),
    "summeval": summeval,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--adapter", help="another adapter for the same base model")
    options = parser.parse_args()
    judge = jl.load_judge("pocket", adapter=options.adapter)
    for part in options.parts:
        PARTS[part](judge, options.data)
