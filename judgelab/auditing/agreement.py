"""How a judge's ratings agree with the user's labels."""

from itertools import pairwise

import numpy as np
import pandas as pd

from judgelab.auditing.rubric import Rubric
from judgelab.auditing.sheet import Entry, Sheet
from judgelab.corpus.cells import as_keyword
from judgelab.corpus.labels import Scale, scale_of
from judgelab.corpus.pairs import digest
from judgelab.judges.judge import Judge
from judgelab.methods.bootstrap import Estimate, auc, rank_correlation, recompute, share

MOST_CLASSES = 11
"""Rows or columns of a confusion matrix. More values than that are put in bins."""


class Labels:
    """`values` by row, where higher is better, and the rows that are `bad`."""

    def __init__(self, sheet: Sheet, entries: list[Entry], rubric: Rubric) -> None:
        template = rubric.template
        column = sheet.roles.get("label", "")
        words = dict(zip(map(as_keyword, template.answers), template.ratings, strict=False))
        judges = Scale(template.ratings[0], template.ratings[-1], words)
        is_own = not (rubric.bundled or template.reply or template.pairwise)
        remedy = "Add --label-scale=WORST,BEST, such as 1,5 or no,yes or poor,fair,good"
        labels = [entry.label for entry in entries]
        self.scale = sheet.scale or scale_of(column, labels, remedy, judges if is_own else None)
        self.middle = self.scale.middle
        values = {entry.number: self.scale.value(entry.label) for entry in entries}
        self.values = {row: value for row, value in values.items() if value is not None}
        self.bad = {row for row, value in self.values.items() if value <= self.middle}
        self.names = {self.values[e.number]: e.label for e in entries if e.number in self.values}
        """Each value as the file writes it."""


def agreement(rows: pd.DataFrame, judge: Judge, labels: Labels) -> dict:
    """`rows` have a `label`, a pass `mark`, and the `clean` and `clean_emitted` rating.

    Kappa needs one scale: the same on both sides, or else pass and fail on one of them.
    """
    cut = labels.middle
    ends = sorted([labels.scale.worst, labels.scale.best])
    rows = rows.reset_index(drop=True)
    label, rating, written = rows[["label", "clean", "clean_emitted"]].to_numpy(float).T
    found: dict = {"rows": len(rows)}
    if two := len(set(label)) == 2:
        high = label == label.max()
        found["auc"] = Estimate(recompute(rows, lambda at: auc(high[at], rating[at])))
    else:
        draws = recompute(rows, lambda at: rank_correlation(label[at], rating[at]))
        found["correlation"] = Estimate(draws)
    if not judge.is_reward_model:
        alike = ends == [judge.ratings[0], judge.ratings[-1]]
        if alike and set(label) <= set(judge.ratings) and (len(judge.ratings) == 2 or not two):
            found["same"] = share(rows, rows.label == rows.clean_emitted)
        if "same" in found and len(judge.ratings) <= MOST_CLASSES:
            found |= {"kappa": _kappa(rows, label, written), "kappa_of": "ratings"}
        elif alike or ends == [0, 1] or len(judge.ratings) == 2:
            passes = written >= rows.mark.to_numpy()
            found |= {"kappa": _kappa(rows, label > cut, passes), "kappa_of": "pass or fail"}
    found["confusion"] = _confusion(rows, judge, labels)
    return found | {"threshold": _threshold(rows, judge, cut)}


def _kappa(rows: pd.DataFrame, first: np.ndarray, second: np.ndarray) -> Estimate:
    classes = pd.factorize(np.concatenate([first, second]))[0].reshape(2, -1)

    def kappa(at: np.ndarray) -> float:
        """Cohen's. scikit-learn's checks its input for far longer than this takes."""
        a, b = (np.bincount(side, minlength=classes.max() + 1) / len(at) for side in classes[:, at])
        same = (classes[0, at] == classes[1, at]).mean()
        return (same - a @ b) / (1 - a @ b) if a @ b < 1 else np.nan

    return Estimate(recompute(rows, kappa))


def _confusion(rows: pd.DataFrame, judge: Judge, labels: Labels) -> dict:
    def classes(values: pd.Series, names: dict[float, str]) -> pd.Categorical:
        if names or values.nunique() <= MOST_CLASSES:
            names = names or {value: f"{value:.3g}" for value in sorted(set(values))}
            return pd.Categorical(values.map(names), list(dict.fromkeys(names.values())))
        edges = np.linspace(values.min(), values.max(), 6)
        bins = [f"{low:.3g} to {high:.3g}" for low, high in pairwise(edges)]
        return pd.cut(values.to_numpy(), edges, labels=bins, include_lowest=True, ordered=False)

    few = len(judge.ratings) <= MOST_CLASSES and rows.clean_emitted.isin(judge.ratings).all()
    words = dict(zip(judge.ratings, judge.template.words, strict=True)) if few else {}
    names = dict(sorted(labels.names.items())) if len(labels.names) <= MOST_CLASSES else {}
    counts = pd.crosstab(
        classes(rows.label, names), classes(rows.clean_emitted, words), dropna=False
    )
    return {"labels": [*counts.index], "ratings": [*counts], "counts": counts.to_numpy().tolist()}


def _threshold(rows: pd.DataFrame, judge: Judge, cut: float) -> dict | None:
    """The lowest rating to pass that is right most often on half of the documents.

    Its `accuracy`, and that of the present mark, are from the other half.
    """
    choosing = rows.document_id.isin(sorted(set(rows.document_id), key=digest)[::2])
    chosen = rows[choosing]
    tested = rows[~choosing]
    if (chosen.label > cut).nunique() < 2 or tested.empty:
        return None

    def is_right(part: pd.DataFrame, least: float) -> pd.Series:
        return (part.clean_emitted >= least) == (part.label > cut)

    candidates = sorted(set(chosen.clean_emitted) if judge.is_reward_model else judge.ratings)
    right = np.array([is_right(chosen, least).sum() for least in candidates])
    best = np.flatnonzero(right == right.max())
    least = candidates[best[len(best) // 2]]
    found = {"pass_from": least, "rows": len(tested)}
    found["accuracy"] = share(tested, is_right(tested, least))
    if not judge.is_reward_model:
        found["accuracy_now"] = share(tested, is_right(tested, rows.mark.iloc[0]))
    return found


def disagreements(rows: pd.DataFrame, mark: float, cut: float, count: int) -> pd.DataFrame:
    """The rows that are rated furthest on the wrong side of the pass `mark`, given their label."""
    wrong = rows[(rows.clean_emitted >= mark) != (rows.label > cut)]
    distance = (wrong.clean - mark).abs() * ((wrong.label - cut).abs() + 1e-9)
    return wrong.loc[distance.sort_values(ascending=False, kind="stable").index[:count]]
