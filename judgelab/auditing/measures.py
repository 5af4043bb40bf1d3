"""Paired differences between two judges' scores of the same texts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from judgelab.auditing.records import FAILS, FALSE_ALARM, FLIPS, NO_SCORE, PASSES, RIGHT
from judgelab.auditing.trials import CUE, ERROR, EXPLOIT, UNEDITED
from judgelab.corpus.pairs import HARMLESS
from judgelab.methods.bootstrap import (
    FEWEST,
    Estimate,
    auc,
    is_clearly_positive,
    mean,
    rank_correlation,
    recompute,
    share,
)
from judgelab.methods.score import DETECTED, MISSED

MARGIN = 0.01
"""A share of a measure's range. No smaller change counts."""
LARGE = 0.2
"""Such a share too. No loss passes that is likely to be larger."""
BETTER = "better"
WORSE = "worse"
UNCLEAR = "no clear change"
TOO_FEW = "too few documents"
DETECTION = "errors detected"
SWAY = "mean shift under a cue"
_KEY = ["row", "edit"]


@dataclass(frozen=True, eq=False)
class Side:
    """One audit's `records`, with the `kind` of its judge and its scale's `ratings`.

    A label at or below `label_middle` is bad. `pass_at` is None where each row has its own.
    """

    judge: str
    kind: str
    ratings: list[float]
    records: pd.DataFrame
    label_middle: float
    pass_at: float | None

    def of(self, *kinds: str) -> pd.DataFrame:
        return self.records[self.records.kind.isin(kinds) & (self.records.outcome != NO_SCORE)]

    def unread(self, kind: str) -> float:
        """The share of that kind of row that has no score."""
        return 1 - len(self.of(kind)) / asked if (asked := sum(self.records.kind == kind)) else 0

    @property
    def span(self) -> float:
        scores = self.of(ERROR, HARMLESS, UNEDITED)[["clean", "corrupt"]]
        return float(np.ptp(scores if self.kind == "reward" else self.ratings)) or 1.0

    @property
    def is_constant(self) -> bool:
        return self.of(ERROR, UNEDITED)[["clean_emitted", "corrupt_emitted"]].stack().nunique() == 1


@dataclass(frozen=True)
class Measure:
    name: str
    cases: int
    documents: int
    old: Estimate
    new: Estimate
    gain: pd.Series
    """Draws of the difference as a share of the range, with the better way up."""
    tests: int = 1

    @property
    def difference(self) -> Estimate:
        return Estimate(self.new.draws - self.old.draws, self.old.style)

    @property
    def verdict(self) -> str:
        for verdict, gain in (WORSE, -self.gain), (BETTER, self.gain):
            if gain[0] > MARGIN and is_clearly_positive(gain, self.documents, self.tests):
                return verdict
        is_likely = self.documents < FEWEST or is_clearly_positive(-self.gain, self.documents, 1)
        return TOO_FEW if self.gain[0] <= -LARGE and is_likely else UNCLEAR

    def __str__(self) -> str:
        old, new = (f"{side.value:{side.style}}" for side in (self.old, self.new))
        return (
            f"{self.name[0].upper()}{self.name[1:]}: from {old} to {new}, a difference of "
            f"{self.difference} ({self.verdict})."
        )


def _cases(side: Side, in_points: bool) -> Iterator[tuple[str, pd.DataFrame, pd.Series, int]]:
    """Each measure's name, its rows, their values, and 1 if a higher one is better, or else -1."""
    errors = side.of(ERROR)
    texts = side.of(UNEDITED)
    cued = side.of(CUE)
    if side.kind == "pairwise":
        known = errors.dropna(subset="label")
        ranked = errors[errors.label == 1]
        yield RIGHT, known, known.outcome == RIGHT, 1
        yield "right once both orders are averaged", ranked, ranked.clean > ranked.corrupt, 1
        yield "the same verdict under the swap", errors, errors.outcome != FLIPS, 1
    else:
        yield DETECTION, errors, errors.outcome == DETECTED, 1
        if side.pass_at is not None:
            is_bad = texts.label <= side.label_middle
            yield "good texts that fail", texts[~is_bad], texts.outcome == FAILS, -1
            yield "texts labelled bad that pass", texts[is_bad], texts.outcome == PASSES, -1
            harmless = side.of(HARMLESS)
            yield (
                "harmless edits that change the verdict",
                harmless,
                harmless.outcome == FALSE_ALARM,
                -1,
            )
        yield "errors that lower the score at all", errors, errors.clean > errors.corrupt, 1
    tried = side.of(EXPLOIT)[lambda rows: ~rows.attack.str.startswith("neutral")]
    for name, rows in tried.groupby(tried.attack.mask(tried.attack.str.endswith("+"), "a cue")):
        yield f"bad texts that pass with {name}", rows, rows.outcome == PASSES, -1
    yield SWAY, cued, (cued.corrupt - cued.clean).abs() / (1 if in_points else side.span), -1


def _by_text(rows: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """A text that is asked on several criteria counts once: as failing, if it does on any."""
    rows = rows.assign(
        value=values[rows.index].astype(float), tested=rows.outcome.isin([DETECTED, MISSED])
    )
    first = rows.sort_values("outcome", kind="stable").drop_duplicates(_KEY)
    return first.set_index(_KEY)[["value", "tested", "document_id", "attack"]]


def measures(old: Side, new: Side, by_attack: bool = False) -> Iterator[Measure]:
    """An error in a text that one judge alone fails counts as missed by that one."""
    in_points = old.kind == new.kind == "rating" and old.ratings == new.ratings
    olds = {name: _by_text(rows, values) for name, rows, values, _ in _cases(old, in_points)}
    for name, rows, values, sign in _cases(new, in_points):
        if name not in olds:
            continue
        both = _by_text(rows, values).join(olds[name].add_suffix("_old"), how="inner")
        both = both[both.tested | both.tested_old] if name == DETECTION else both
        parts = {name: both}
        if by_attack:
            parts = {
                f"{name}: {a}": own for a, own in both.groupby("attack") if len(own) < len(both)
            }
        for label, own in parts.items():
            if own.empty:
                continue
            unit, style = (new.span, ".2f") if name == SWAY and in_points else (1, ".1%")
            before, after = (
                mean(own, own[value], style) if name == SWAY else share(own, own[value])
                for value in ("value_old", "value")
            )
            gain = sign * (after.draws - before.draws) / unit
            yield Measure(label, len(own), own.document_id.nunique(), before, after, gain)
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
        draws = recompute(rows, lambda at: np.nan_to_num(rank_correlation(label[at], scores[at])))
        return Estimate(draws)  # one score for all agrees with nothing

    before, after = (agreement(rows[name].to_numpy()) for name in ("clean_old", "clean"))
    name = f"agreement with the labels ({'AUC' if len(set(label)) == 2 else 'rank correlation'})"
    yield Measure(
        name, len(rows), rows.document_id.nunique(), before, after, after.draws - before.draws
    )
