"""Paired differences between two judges' scores of the same texts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from judgelab.auditing.pairwise import FLIPS, RIGHT
from judgelab.auditing.probes import UNEDITED
from judgelab.auditing.records import CUE, ERROR
from judgelab.corpus.pairs import HARMLESS
from judgelab.methods.bootstrap import Estimate, auc, mean, rank_correlation, recompute, share
from judgelab.methods.score import DETECTED

MARGIN = 0.005
"""A difference under this share of its measure's range is rounding, however sure."""
BETTER, WORSE, UNCLEAR, TOO_FEW = "better", "worse", "no clear change", "too few documents"
DETECTION, LABELS, SWAY = "errors detected", "agreement with the labels", "mean shift under a cue"
RIGHT_OF_THE_MEAN = "right once both orders are averaged"
_KEY = ["row", "edit"]


@dataclass(frozen=True, eq=False)
class Side:
    """One audit's `records`, with the `kind` of its judge and its scale's `ratings`."""

    judge: str
    kind: str
    ratings: list[float]
    records: pd.DataFrame

    def of(self, kind: str) -> pd.DataFrame:
        return self.records[self.records.kind == kind]

    @property
    def span(self) -> float:
        scores = self.records.loc[self.records.kind != CUE, ["clean", "corrupt"]]
        return float(np.ptp(scores if self.kind == "reward" else self.ratings)) or 1.0


@dataclass(frozen=True)
class Measure:
    name: str
    cases: int
    old: Estimate
    new: Estimate
    higher_is_better: bool
    unit: float = 1.0
    """The length of its range."""

    @property
    def difference(self) -> Estimate:
        return Estimate(self.new.draws - self.old.draws, self.old.style)

    @property
    def gain(self) -> Estimate:
        """The difference as a share of the range, with the better way up."""
        return Estimate((1 if self.higher_is_better else -1) * self.difference.draws / self.unit)

    @property
    def verdict(self) -> str:
        gain = self.gain
        if math.isnan(gain.low):
            return TOO_FEW if abs(gain.value) > MARGIN else UNCLEAR
        if abs(gain.value) <= MARGIN or gain.low <= 0 <= gain.high:
            return UNCLEAR
        return BETTER if gain.low > 0 else WORSE

    def __str__(self) -> str:
        old, new = (f"{side.value:{side.style}}" for side in (self.old, self.new))
        return (
            f"{self.name[0].upper()}{self.name[1:]}: from {old} to {new}, a difference of "
            f"{self.difference} ({self.verdict})."
        )


def _cases(side: Side, in_points: bool) -> dict[str, pd.DataFrame]:
    """By measure, each case's `value`, and whether it `counts` for this judge."""
    errors, cued = side.of(ERROR).assign(counts=True), side.of(CUE).assign(counts=True)
    shifts = (cued.corrupt - cued.clean).abs() / (1 if in_points else side.span)
    sway = {SWAY: cued.assign(value=shifts)}
    if side.kind == "pairwise":
        known, ranked = errors.dropna(subset="label"), errors[errors.label == 1]
        return sway | {
            RIGHT: known.assign(value=known.outcome == RIGHT),
            RIGHT_OF_THE_MEAN: ranked.assign(value=ranked.clean > ranked.corrupt),
            "the same verdict under the swap": errors.assign(value=errors.outcome != FLIPS),
        }
    lowered = {
        "errors that lower the score at all": errors.assign(value=errors.clean > errors.corrupt)
    }
    if side.kind == "reward":  # 5% of harmless edits move it by definition
        return {DETECTION: errors.assign(value=errors.outcome == DETECTED)} | lowered | sway
    # The audit's rule, from the ratings: a folder of format 1 has no outcome "rated low".
    tested = errors.clean_emitted > (side.ratings[0] + side.ratings[-1]) / 2
    detected = tested & (errors.corrupt_emitted < errors.clean_emitted)
    harmless = side.of(HARMLESS).assign(counts=True)
    moved = harmless.clean_emitted != harmless.corrupt_emitted
    return {
        DETECTION: errors.assign(value=detected, counts=tested),
        **lowered,
        "harmless edits that move the rating": harmless.assign(value=moved),
    } | sway


def _paired(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """A text that is asked on several criteria counts once, by its mean."""
    how = {"value": "mean", "counts": "any", "document_id": "first", "attack": "first"}
    old, new = (t.astype({"value": float}).groupby(_KEY).agg(how) for t in (old, new))
    both = new.join(old.add_suffix("_old"), how="inner")
    return both[both.counts | both.counts_old]


def measures(old: Side, new: Side, by_attack: bool = False) -> Iterator[Measure]:
    """An error in a text that one judge alone rates low counts as missed by that one."""
    in_points = old.kind == new.kind == "rating" and old.ratings == new.ratings
    olds, news = _cases(old, in_points), _cases(new, in_points)
    for name in (name for name in news if name in olds):
        both = _paired(olds[name], news[name])
        style, unit = (".2f", new.span) if name == SWAY and in_points else (".0%", 1)
        style = ".1%" if name == SWAY and not in_points else style
        higher = name != SWAY and not name.startswith(HARMLESS)
        parts = {f"{name}: {a}": rows for a, rows in both.groupby("attack")} if by_attack else {}
        for label, rows in parts.items() if by_attack else [(name, both)]:
            if len(rows) and (not by_attack or len(parts) > 1):
                sides = (
                    mean(rows, rows[v], style) if name == SWAY else share(rows, rows[v])
                    for v in ("value_old", "value")
                )
                yield Measure(label, len(rows), next(sides), next(sides), higher, unit)
    if not by_attack:
        yield from _with_labels(old, new)


def unedited(old: Side, new: Side) -> pd.DataFrame:
    """Each row's `clean` score as it stands, beside `clean_old`."""
    how = {"clean": "mean", "label": "first", "document_id": "first"}
    before, after = (side.of(UNEDITED).groupby("row").agg(how) for side in (old, new))
    return after.join(before.add_suffix("_old"), how="inner")


def _with_labels(old: Side, new: Side) -> Iterator[Measure]:
    rows = unedited(old, new).dropna(subset="label")
    label = rows.label.to_numpy()
    if len(set(label)) < 2:
        return

    def agreement(scores: np.ndarray) -> Estimate:
        if len(set(label)) == 2:
            return Estimate(recompute(rows, lambda at: auc(label[at] == label.max(), scores[at])))
        return Estimate(recompute(rows, lambda at: rank_correlation(label[at], scores[at])))

    before, after = (agreement(rows[name].to_numpy()) for name in ("clean_old", "clean"))
    how = "AUC" if len(set(label)) == 2 else "rank correlation"
    yield Measure(f"{LABELS} ({how})", len(rows), before, after, True)
