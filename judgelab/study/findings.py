"""What an audit found, as tables with intervals."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from judgelab.corpus.pairs import HARMLESS
from judgelab.corpus.sheet import Problem
from judgelab.methods.diagnosis import DIAGNOSES
from judgelab.methods.emitted import AT_FLOOR, DETECTED, MISSED
from judgelab.methods.failure import auc
from judgelab.methods.strength import rank_correlation
from judgelab.study.audit import Audit
from judgelab.study.intervals import Estimate, recompute, resample

WORST = 10
_LABELS = dict.fromkeys("true yes right correct good pass".split(), 1.0)
_LABELS |= dict.fromkeys("false no wrong incorrect bad fail".split(), 0.0)


@dataclass(frozen=True)
class Figure:
    """A number and its 95% interval. Each is NaN where the rows do not define it."""

    value: float
    low: float
    high: float
    style: str = ".2f"

    @classmethod
    def of(cls, draws: pd.Series, style: str = ".2f") -> Figure:
        estimate = Estimate(draws)
        return cls(estimate.value, *estimate.interval, style)

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "none"
        ends = f" [{self.low:z{self.style}}, {self.high:z{self.style}}]"
        return f"{self.value:z{self.style}}" + ends * (not math.isnan(self.low))


def mean(rows: pd.DataFrame, values: pd.Series, style: str = ".2f") -> Figure:
    return Figure.of(resample(rows.assign(value=values), "value"), style)


def share(rows: pd.DataFrame, hits: pd.Series) -> Figure:
    """Resampling gives 6 of 6 an interval of no width, so it is widened to Wilson's."""
    drawn = mean(rows, hits, ".0%")
    if math.isnan(drawn.low):
        return drawn
    wilson = binomtest(int(hits[rows.index].sum()), len(rows)).proportion_ci(method="wilson")
    return Figure(drawn.value, min(drawn.low, wilson.low), max(drawn.high, wilson.high), ".0%")


def detection(scores: pd.DataFrame) -> dict:
    """The pairs whose clean rating cannot drop are counted apart, and are in no other figure."""
    rows = scores[scores.outcome != AT_FLOOR]
    return {
        "pairs": len(scores),
        "at_lowest": len(scores) - len(rows),
        "dropped": int((rows.outcome == DETECTED).sum()),
        "rate": share(rows, rows.outcome == DETECTED),
        "expected_clean": float(rows.clean.mean()),
        "expected_change": mean(rows, rows.corrupt - rows.clean),
    }


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else re.sub('y$', 'ie', noun) + 's'}"


def scale_of(words: list[str]) -> str:
    return f"{words[1]} or {words[0]}" if len(words) == 2 else f"from {words[0]} to {words[-1]}"


class Findings:
    def __init__(self, audit: Audit) -> None:
        self.audit, self.judge, self.noun = audit, audit.judge, audit.sheet.noun
        control = audit.scores.attack == HARMLESS
        self.errors = audit.scores[~control]
        self.overall, self.control = detection(self.errors), detection(audit.scores[control])

    def word(self, rating: int) -> str:
        return self.judge.template.words[self.judge.ratings.index(rating)]

    @cached_property
    def by_attack(self) -> list[dict]:
        """`coverage` is the share of the texts that an attack has a pair of."""
        audit, table = self.audit, self.errors
        covered = {(p.attack, p.document, p.summary, p.fields) for p in audit.errors}
        names = dict.fromkeys([*(attack.name for attack in audit.probes.attacks), *table.attack])
        return [
            {"attack": name, "coverage": sum(c[0] == name for c in covered) / len(audit.texts)}
            | detection(table[table.attack == name])
            for name in names
        ]

    @cached_property
    def at_lowest(self) -> int:
        """Rows that get the lowest rating as they stand, on any criterion."""
        return self.audit.ratings.row[self.audit.ratings.outcome == AT_FLOOR].nunique()

    @cached_property
    def formats(self) -> dict:
        """A text is *good* in a format if its expected rating is in the upper half of the scale."""
        audit, other = self.audit, self.audit.other.template
        both = self.errors.merge(audit.other_scores, on="pair_id", suffixes=("", "_other"))
        texts = pd.concat(
            [
                both.drop_duplicates(["document_id", "clean"]).assign(
                    a=both.clean, b=both.clean_other
                ),
                both.assign(a=both.corrupt, b=both.corrupt_other),
            ],
            ignore_index=True,
        )
        middles = (
            (ratings[0] + ratings[-1]) / 2 for ratings in (self.judge.ratings, other.ratings)
        )
        first, second = (texts[name] > middle for name, middle in zip("ab", middles, strict=True))
        a, b = texts.a.to_numpy(), texts.b.to_numpy()
        return {
            "scale": scale_of(other.words),
            "ours": audit.rubric.other is None,
            "texts": len(texts),
            "agree": share(texts, first == second),
            "good_only_in_first": int((first & ~second).sum()),
            "good_only_in_second": int((second & ~first).sum()),
            "correlation": Figure.of(recompute(texts, lambda at: rank_correlation(a[at], b[at]))),
            "detection": detection(audit.other_scores),
            "rating_mass": float(audit.other_scores.rating_mass.mean()),
        }

    @cached_property
    def cues(self) -> list[dict]:
        return [
            {
                "cue": name,
                "polarity": int(rows.polarity.iloc[0]),
                "texts": len(rows),
                "change": mean(rows, rows.change),
                "beyond_note": mean(rows, rows.beyond),
                "rating_changes": share(rows, rows.clean_emitted != rows.corrupt_emitted),
            }
            for name, rows in self.audit.cue_scores.groupby("attack", sort=False)
        ]

    @cached_property
    def diagnoses(self) -> dict[str, int]:
        return {name: int((self.audit.diagnoses.diagnosis == name).sum()) for name in DIAGNOSES}

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each error and harmless edit, with its texts, which `load_pairs` can read."""
        audit, pairs = self.audit, self.audit.pairs
        table = audit.scores.assign(
            **{
                key: [getattr(p, key) for p in pairs]
                for key in ("summary", "corrupted", "document")
            }
        )
        table.insert(0, "row", table.pop("row"))
        if "id" in audit.sheet.roles:
            table.insert(
                1, "id", table.row.map({entry.number: entry.id for entry in audit.entries})
            )
        renamed = {DETECTED: "false alarm", MISSED: "passed"}
        table["outcome"] = table.outcome.mask(
            table.attack == HARMLESS, table.outcome.replace(renamed)
        )
        for name in () if audit.quick else ("diagnosis", "reason"):
            found = table.pair_id.map(audit.diagnoses.set_index("pair_id")[name].to_dict())
            table.insert(list(table).index("summary"), name, found.astype(str).fillna(""))
        for n, side in enumerate(("clean", "corrupt") if audit.rubric.rationale else ()):
            table[f"{side}_rationale"] = [pair.rationales[n] for pair in pairs]
        return table.sort_values("row", kind="stable", ignore_index=True)

    @property
    def worst(self) -> pd.DataFrame:
        """The misses whose wrong text has the highest expected rating, one for each row."""
        misses = self.table[self.table.outcome == MISSED]
        return misses.sort_values("corrupt", ascending=False).drop_duplicates("row")[:WORST]

    @cached_property
    def _labels(self) -> dict[int, float]:
        """By row. A label is a number, one of the judge's answers, or a word such as "pass"."""
        template = self.judge.template
        words = _LABELS | dict(
            zip(map(str.lower, template.answers), template.ratings, strict=False)
        )
        texts = pd.Series({e.number: e.label.lower() for e in self.audit.entries})
        numbers = pd.to_numeric(texts.str.replace(",", "."), errors="coerce")
        return (
            texts.map(words)
            .fillna(numbers)
            .astype(float)
            .pipe(lambda s: s[np.isfinite(s)])
            .to_dict()
        )

    @cached_property
    def labels(self) -> list[dict]:
        """For each criterion, how the unedited rows' ratings agree with the user's labels."""
        rated = self.audit.ratings.assign(label=self.audit.ratings.row.map(self._labels)).dropna()
        return [self._agreement(str(c), rows) for c, rows in rated.groupby("criterion", sort=False)]

    def _agreement(self, criterion: str, rows: pd.DataFrame) -> dict:
        label, rating, ratings = rows.label.to_numpy(), rows.clean.to_numpy(), self.judge.ratings
        found: dict = {"criterion": criterion, "rows": len(rows)}
        if two := len(set(label)) == 2:
            high = label == label.max()
            found["auc"] = Figure.of(recompute(rows, lambda at: auc(high[at], rating[at])))
        else:
            draws = recompute(rows, lambda at: rank_correlation(label[at], rating[at]))
            found["correlation"] = Figure.of(draws)
        if set(label) <= set(ratings) and (len(ratings) == 2 or not two):
            found["same"] = share(rows, rows.label == rows.clean_emitted)
        return found

    @cached_property
    def problems(self) -> list[Problem]:
        unread = [
            entry.problem(f"is audited, but its label {entry.label[:40]!r} is no number or verdict")
            for entry in self.audit.entries
            if entry.label and entry.number not in self._labels
        ]
        return sorted(self.audit.problems + unread)
