"""What an audit found, as tables with intervals."""

from __future__ import annotations

import math
import re
from functools import cached_property
from itertools import compress

import pandas as pd

from judgelab.auditing.agreement import agreement, disagreements
from judgelab.auditing.audit import RATED_LOW, Audit
from judgelab.auditing.diagnosis import DIAGNOSES
from judgelab.auditing.probes import text_of
from judgelab.auditing.sheet import Entry, Problem
from judgelab.corpus.pairs import HARMLESS, digest
from judgelab.engine.families import can_replay
from judgelab.methods.bootstrap import (
    Estimate,
    auc,
    mean,
    rank_correlation,
    recompute,
    share,
)
from judgelab.methods.rounding import is_coarse, rounding_noise
from judgelab.methods.score import AT_FLOOR, DETECTED, MISSED, noise_of

WORST = 10
ALREADY_LOW = "rated at or below the middle of the scale before any edit"


def detection(scores: pd.DataFrame) -> dict:
    """Pairs whose clean text the judge rates low are counted apart, and are in no other figure."""
    rows = scores[scores.outcome.isin([DETECTED, MISSED])]
    return _figures(scores, rows, rows.outcome == DETECTED)


def moved(scores: pd.DataFrame, noise: float) -> pd.Series:
    return (scores.clean_emitted - scores.corrupt_emitted).abs() > noise


def false_alarms(scores: pd.DataFrame, noise: float = 0) -> dict:
    """A harmless edit should move no rating, up or down. One under two criteria counts once."""
    alarms = moved(scores, noise)
    rows = scores.loc[alarms.sort_values(ascending=False, kind="stable").index]
    rows = rows.drop_duplicates("edit").sort_index()
    counts = {"at_lowest": 0, "rated_low": 0, "moved": int(alarms[rows.index].sum())}
    counts["dropped"] = int((rows.clean_emitted - rows.corrupt_emitted > noise).sum())
    return _figures(rows, rows, alarms[rows.index]) | counts


def _figures(scores: pd.DataFrame, tested: pd.DataFrame, hits: pd.Series) -> dict:
    return {
        "pairs": len(scores),
        "at_lowest": int((scores.outcome == AT_FLOOR).sum()),
        "rated_low": int((scores.outcome == RATED_LOW).sum()),
        "tested": len(tested),
        "dropped": int(hits.sum()),
        "rate": share(tested, hits),
        "expected_clean": float(tested.clean.mean()),
        "expected_change": mean(tested, tested.corrupt - tested.clean),
    }


def swaying(cues: list[dict]) -> list[dict]:
    """The cues that clearly move the judge, and by more than their note does, strongest first."""
    clear = [
        row
        for row in cues
        if all(row[name].low > 0 for name in ("change", "beyond_note"))
        or all(row[name].high < 0 for name in ("change", "beyond_note"))
    ]
    return sorted((row for row in clear if row["polarity"]), key=lambda r: -abs(r["change"].value))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else re.sub('y$', 'ie', noun) + 's'}"


def scale_of(words: list[str]) -> str:
    return f"{words[1]} or {words[0]}" if len(words) == 2 else f"from {words[0]} to {words[-1]}"


def cue_shift(name: object, rows: pd.DataFrame) -> dict:
    """What one cue's rows show, by themselves and beyond the neutral note."""
    return {
        "cue": name,
        "polarity": int(rows.polarity.iloc[0]),
        "texts": len(rows),
        "change": mean(rows, rows.change),
        "beyond_note": mean(rows, rows.beyond),
    }


class Findings:
    def __init__(self, audit: Audit) -> None:
        self.audit, self.judge, self.noun = audit, audit.judge, audit.sheet.noun
        control = audit.scores.attack == HARMLESS
        edits = [
            digest(pair.document_id, pair.summary, pair.fields, pair.corrupted)
            for pair in audit.harmless
        ]
        self.errors, self.harmless = (
            audit.scores[~control],
            audit.scores[control].assign(edit=edits),
        )
        self.noise = noise_of(audit.scores) if self.judge.is_reward_model else 0
        """How far a rating must move to count."""
        self.overall, self.control = detection(self.errors), false_alarms(self.harmless, self.noise)

    @cached_property
    def untested(self) -> dict[str, list[Entry]]:
        """The rows of which no error counts in the detection rate, by cause."""
        audit = self.audit
        counting = self.errors.outcome.isin([DETECTED, MISSED])
        tested = set(map(text_of, compress(audit.errors, counting)))
        low = set(map(text_of, audit.errors)) - tested
        rows = [entry for entry in audit.good if audit.probes.text_of(entry) in low]
        return audit.unattacked | ({ALREADY_LOW: rows} if rows else {})

    @property
    def rows_tested(self) -> int:
        return len(self.audit.entries) - sum(map(len, self.untested.values()))

    @property
    def rows_to_test(self) -> int:
        """All that were read and are not labelled bad, the unreadable ones too."""
        return len(self.audit.good) + len(self.audit.problems)

    def shortfall(self, least: float) -> str:
        """Why the audit fails a detection rate of `least`, or ""."""
        if not self.rows_tested or 2 * self.rows_tested < self.rows_to_test:
            return (
                f"Only {self.rows_tested:,} of {counted(self.rows_to_test, 'row')} could be "
                "tested, and a detection rate needs half of them"
            )
        if self.overall["rate"].value >= least:
            return ""
        return (
            f"{self.overall['dropped']} of {counted(self.overall['tested'], 'error')} were "
            f"detected, which is not {100 * least:g}% or more"
        )

    @cached_property
    def constant(self) -> float | None:
        """The one rating that the judge writes for every text, edited or not, if it is so."""
        scored = self.audit.scored
        ratings = {*scored.clean_emitted, *scored.corrupt_emitted}
        return ratings.pop() if len(ratings) == 1 and len(scored) > 1 else None

    @cached_property
    def separation(self) -> Estimate:
        """The chance that an error lowers the expected rating more than a harmless edit does."""
        harmless = self.harmless.groupby(["edit", "document_id"])[["clean", "corrupt"]].mean()
        rows = pd.concat([self.errors, harmless.reset_index()], ignore_index=True)
        is_error, fall = rows.index < len(self.errors), (rows.clean - rows.corrupt).to_numpy()
        return Estimate(recompute(rows, lambda at: auc(is_error[at], fall[at])))

    @cached_property
    def rounding(self) -> dict | None:
        """In 16 bits, how far a few pairs lie from float32: NaN where replay cannot tell."""
        if not is_coarse(self.judge):
            return None
        if (
            not (can_replay(self.judge.model) and self.audit.can_trace)
            or self.judge.has_user_hooks()
        ):
            return {"pairs": 0, "rating": math.nan, "gap": math.nan}
        noise = rounding_noise(self.judge, (self.audit.pairs or self.audit.unedited).sample(8, 2))
        return {"pairs": len(noise), "rating": noise.rating.max(), "gap": noise.gap.max()}

    def word(self, rating: float) -> str:
        if self.judge.is_reward_model:
            return f"{rating:.2f}"
        return self.judge.template.words[self.judge.ratings.index(rating)]

    @cached_property
    def by_attack(self) -> list[dict]:
        """`coverage` is the share of the texts that an attack has a pair of."""
        audit, table = self.audit, self.errors
        covered = {(p.attack, p.document, p.summary, p.fields) for p in audit.errors}
        names = dict.fromkeys([*(attack.name for attack in audit.probes.attacks), *table.attack])
        return [
            {
                "attack": name,
                "coverage": sum(c[0] == name for c in covered) / max(1, len(audit.texts)),
            }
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
        if self.judge.is_reward_model:
            return {"texts": 0}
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
        first, second = texts.a > self.judge.template.middle, texts.b > other.middle
        a, b = texts.a.to_numpy(), texts.b.to_numpy()
        return {
            "scale": scale_of(other.words),
            "ours": audit.rubric.other is None,
            "texts": len(texts),
            "agree": share(texts, first == second),
            "good_only_in_first": int((first & ~second).sum()),
            "good_only_in_second": int((second & ~first).sum()),
            "correlation": Estimate(recompute(texts, lambda at: rank_correlation(a[at], b[at]))),
            "detection": detection(audit.other_scores),
            "rating_mass": float(audit.other_scores.rating_mass.mean()),
        }

    @cached_property
    def cues(self) -> list[dict]:
        return [
            cue_shift(name, rows) | {"rating_changes": share(rows, moved(rows, self.noise))}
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
        alarms = moved(table, self.noise).map({False: "passed", True: "false alarm"})
        table["outcome"] = table.outcome.mask(table.attack == HARMLESS, alarms)
        for name in () if audit.quick else ("diagnosis", "reason"):
            found = table.pair_id.map(audit.diagnoses.set_index("pair_id")[name].to_dict())
            table.insert(list(table).index("summary"), name, found.astype(str).fillna(""))
        for n, side in enumerate(("clean", "corrupt") if audit.rubric.written else ()):
            table[f"{side}_rationale"] = [pair.rationales[n] for pair in pairs]
        return table.sort_values("row", kind="stable", ignore_index=True)

    @property
    def worst(self) -> pd.DataFrame:
        """The misses whose wrong text has the highest expected rating, one for each row."""
        misses = self.table[self.table.outcome == MISSED]
        return misses.sort_values("corrupt", ascending=False).drop_duplicates("row")[:WORST]

    @cached_property
    def _labelled(self) -> pd.DataFrame:
        rated = self.audit.ratings
        rated = rated.assign(label=rated.row.map(self.audit.labels.values)).dropna()
        if not set(rated.criterion) <= {*self.judge.template.criteria, *self.audit.usual_criteria}:
            rated["criterion"] = "each row's own"
        return rated

    @cached_property
    def labels(self) -> list[dict]:
        """For each criterion, how the unedited rows' ratings agree with the user's labels."""
        return [
            {"criterion": name} | agreement(rows, self.judge, self.audit.labels)
            for name, rows in self._labelled.groupby("criterion", sort=False)
        ]

    @cached_property
    def disagreements(self) -> list[dict]:
        rows, entries = self._labelled, {entry.number: entry for entry in self.audit.entries}
        middle = rows.clean.median() if self.judge.is_reward_model else self.judge.template.middle
        worst = disagreements(rows, middle, self.audit.labels.middle, WORST).drop_duplicates("row")
        return [
            {"row": row, "label": entries[row].label, "rating": self.word(written)}
            | {"text": entries[row].summary, "document": entries[row].document}
            for row, written in zip(worst.row, worst.clean_emitted, strict=True)
        ]

    @cached_property
    def problems(self) -> list[Problem]:
        unread = [
            entry.problem(f"is audited, but its label {entry.label[:40]!r} is not on the scale")
            for entry in self.audit.entries
            if entry.label and entry.number not in self.audit.labels.values
        ]
        return sorted(self.audit.problems + unread)
