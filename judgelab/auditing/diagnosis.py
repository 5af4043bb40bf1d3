"""Where inside a judge a missed error is lost.

For each criterion, place (`signals.py`) and layer, the *error direction* is the mean move of the
errors that the judge detects. A pair's z is its move along that direction, less the harmless
edits' mean, over their standard deviation. Only the layers count in which z tells detected errors
from harmless edits, each document under a direction fitted without it. A place shows an error if
its largest z there is beyond that of 95% of the harmless edits.

The signals are too large to ship, so the diagnoses ship in their place.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from judgelab.auditing.signals import PLACES, Fault, Signals, signals
from judgelab.corpus.pairs import HARMLESS, Pairs, digest
from judgelab.engine.families import can_replay
from judgelab.judges.judge import Judge
from judgelab.methods.bootstrap import auc
from judgelab.methods.effects import every_other
from judgelab.methods.score import DETECTED, MISSED
from judgelab.sweep.pairs import LABELS
from judgelab.sweep.shipped import SHIPPED, derived_table

NOT_NOTICED, NOT_ROUTED, NOT_INTEGRATED = "not noticed", "not routed", "not integrated"
UNDETERMINED = "undetermined"
DIAGNOSES = (NOT_NOTICED, NOT_ROUTED, NOT_INTEGRATED, UNDETERMINED)
FEWEST = 8
"""Detected errors, and harmless edits, for a calibration."""
SEPARATION = 0.8
"""The AUC from which a layer counts."""
NULL = 0.95


@dataclass(frozen=True, eq=False)
class Gauge:
    """One place's `directions` [layers, hidden], and the harmless edits' projections on them."""

    directions: np.ndarray
    null: np.ndarray
    telling: np.ndarray
    """Whether each layer counts."""

    def beyond_null(self, moves: np.ndarray) -> np.ndarray:
        """The largest z, less the harmless edits' 95th percentile of it."""
        largest = self._largest(_along(moves, self.directions))
        return largest - np.quantile(self._largest(self.null), NULL)

    def _largest(self, projections: np.ndarray) -> np.ndarray:
        z = (projections - self.null.mean(0)) / (self.null.std(0, ddof=1) + 1e-9)
        return z[:, self.telling].max(1)


Calibration = dict[str, tuple[Gauge, ...] | str]
"""By criterion, a gauge for each place, or else why there is none."""


def _along(moves: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return np.einsum("plh,lh->pl", moves, directions)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _gauge(errors: np.ndarray, documents: np.ndarray, harmless: np.ndarray) -> Gauge:
    total, held_out = errors.sum(0, dtype=float), np.empty(errors.shape[:2])
    for own in (documents == name for name in set(documents)):
        held_out[own] = _along(errors[own], _unit(total - errors[own].sum(0, dtype=float)))
    null = _along(harmless, _unit(total))
    is_error = np.arange(len(errors) + len(harmless)) < len(errors)
    separations = np.array([auc(is_error, layer) for layer in np.vstack([held_out, null]).T])
    return Gauge(_unit(total), null, separations >= SEPARATION)


def calibrate(read: Signals) -> Calibration:
    """Fit on the detected errors and the harmless edits among some pairs."""
    table, calibration = read.table, Calibration()
    for criterion in table.criterion.unique():
        own, is_control = table.criterion == criterion, table.attack == HARMLESS
        errors = read.where(own & ~is_control & (table.outcome == DETECTED))
        harmless = read.where(own & is_control)
        documents = errors.table.document_id.to_numpy()
        if len(documents) < FEWEST or len(set(documents)) < 2:
            calibration[criterion] = f"other documents have under {FEWEST} detected errors"
        elif len(harmless.table) < FEWEST:
            calibration[criterion] = f"other documents have under {FEWEST} harmless edits"
        else:
            places = range(len(PLACES))
            gauges = [_gauge(errors.moves[:, n], documents, harmless.moves[:, n]) for n in places]
            blind = "no layer tells detected errors from harmless edits"
            calibration[criterion] = (
                tuple(gauges) if all(g.telling.any() for g in gauges) else blind
            )
    return calibration


def diagnose(read: Signals, calibration: Calibration) -> pd.DataFrame:
    """The signals' table with a `diagnosis`, as if each pair were missed.

    `at_edit` and `at_end` are above 0 where that place shows the error. `reason` says why a
    diagnosis is undetermined.
    """
    table = read.table.assign(at_edit=np.nan, at_end=np.nan, reason="")
    for criterion, rows in table.groupby("criterion"):
        gauges = calibration.get(str(criterion), "no other document is judged on this criterion")
        if isinstance(gauges, str):
            table.loc[rows.index, "reason"] = gauges
            continue
        for n, (place, gauge) in enumerate(zip(PLACES, gauges, strict=True)):
            table.loc[rows.index, f"at_{place}"] = gauge.beyond_null(read.moves[rows.index, n])
    noticed, arrives = table.at_edit > 0, table.at_end > 0
    table.loc[arrives & ~noticed, "reason"] = "it shows at the last position but not at the edit"
    cases = [table.reason != "", ~noticed, ~arrives]
    names = np.select(cases, [UNDETERMINED, NOT_NOTICED, NOT_ROUTED], NOT_INTEGRATED)
    return table.assign(diagnosis=names)


CALIBRATING, FOLDS = 60, 10
"""The most documents to calibrate on. Each of them is diagnosed without its own fold."""
UPPER = 0.7
"""The depth from which layers are upper ones."""
TRUSTED = 0.7
"""The share of independent faults to name rightly, or else the diagnosis is experimental."""
COLUMNS = [*LABELS, "outcome", "at_edit", "at_end", "diagnosis", "reason"]


def diagnose_misses(
    judge: Judge, pairs: Pairs, scores: pd.DataFrame, progress: bool = True
) -> pd.DataFrame:
    """A row for each missed error in `scores`, which is the table of `emitted` for `pairs`."""
    missed = set(scores.pair_id[(scores.outcome == MISSED) & (scores.attack != HARMLESS)])
    names = sorted(pairs.by_document(), key=digest)

    def of(documents: Collection[str]) -> Pairs:
        return pairs.where(lambda pair: pair.document_id in documents)

    def parts() -> Iterator[pd.DataFrame]:
        if not missed:
            return
        first = signals(judge, of(set(names[:CALIBRATING])), progress=progress)
        if judge.is_reward_model:  # what it detects depends on all the harmless edits
            first.table["outcome"] = first.table.pair_id.map(scores.set_index("pair_id").outcome)
        for fold in range(FOLDS):
            own = first.table.document_id.isin(names[fold:CALIBRATING:FOLDS])
            if (wanted := own & first.table.pair_id.isin(missed)).any():
                yield diagnose(first.where(wanted), calibrate(first.where(~own)))
        calibration = calibrate(first)
        for start in range(CALIBRATING, len(names), CALIBRATING):
            later = of(set(names[start : start + CALIBRATING])).where(lambda p: p.id in missed)
            if later:
                yield diagnose(signals(judge, later, progress=progress), calibration)

    return _kept("diagnosis", judge, pairs, parts, COLUMNS, sorted(missed))


def plant_faults(
    judge: Judge, pairs: Pairs, *, independent: bool = False, progress: bool = True
) -> pd.DataFrame:
    """A row for each `fault` and each error that the healthy judge detects, with its `outcome`.

    `pairs` holds harmless edits too. Half of the documents give the calibration and the faults'
    directions, and the rows come from the other half. A fault is named by its right diagnosis.
    The `independent` faults break heads and MLPs, and use none of the diagnosis's directions.
    """
    columns = [*COLUMNS, "fault"]
    if not can_replay(judge.model) or judge.has_user_hooks():
        table = pd.DataFrame(columns=columns, dtype=str)
        table.attrs = {"judge": judge.name, "source": "none, as a fault needs the replay engine"}
        return table

    def parts() -> Iterator[pd.DataFrame]:
        healthy = signals(judge, pairs, progress=progress)
        table, fitting = (
            healthy.table,
            healthy.table.document_id.isin(every_other(pairs.by_document())),
        )
        calibration = calibrate(healthy.where(fitting))
        caught = table[~fitting & (table.outcome == DETECTED) & (table.attack != HARMLESS)]
        for criterion, rows in caught.groupby("criterion"):
            if isinstance(gauges := calibration.get(str(criterion), ""), str):
                continue
            ids = set(rows.pair_id)
            tested = Pairs(pair for pair in pairs if pair.id in ids)
            for name, fault in (
                _in_parts(judge) if independent else _along_directions(*gauges)
            ).items():
                found = diagnose(signals(judge, tested, fault, progress=progress), calibration)
                yield found.assign(fault=name)

    return _kept("planted-parts" if independent else "planted", judge, pairs, parts, columns)


def caution() -> str:
    """What a report must say of the diagnosis, from the shipped test on independent faults."""
    rows = pd.concat(map(pd.read_parquet, SHIPPED.glob("planted-parts-*.parquet")))
    misses = rows[rows.outcome == MISSED]
    right = (misses.diagnosis == misses.fault).groupby(misses.fault).mean()
    if right.mean() >= TRUSTED:
        return ""
    return (
        f"This diagnosis is experimental: of the faults that we planted in pocket, it named "
        f"{right.mean():.0%} rightly, and {right.min():.0%} of those that were {right.idxmin()}."
    )


def _in_parts(judge: Judge) -> dict[str, Fault]:
    upper = tuple(range(round(UPPER * judge.layers) - 1, judge.layers))
    return {
        NOT_NOTICED: Fault(knockout=True),
        NOT_ROUTED: Fault(cut=True),
        NOT_INTEGRATED: Fault(frozen=upper),
    }


def _along_directions(edit: Gauge, end: Gauge) -> dict[str, Fault]:
    layers = len(edit.directions)
    upper = range(round(UPPER * layers) - 1, layers - 1)  # their outputs are the next ones' inputs
    return {
        NOT_NOTICED: Fault(within={n: edit.directions[[n]] for n in range(layers)}),
        NOT_ROUTED: Fault(cut=True),
        NOT_INTEGRATED: Fault(after={n: end.directions[[n]] for n in upper}),
    }


def _kept(
    name: str,
    judge: Judge,
    pairs: Pairs,
    parts: Callable[[], Iterator[pd.DataFrame]],
    columns: list[str],
    *given: object,
) -> pd.DataFrame:
    """The parts as one stored table."""

    def compute() -> pd.DataFrame:
        found = [part[columns] for part in parts()]
        return (
            pd.concat(found, ignore_index=True)
            if found
            else pd.DataFrame(columns=columns, dtype=str)
        )

    asked = [
        (pair.id, pair.document_id, pair.criterion, digest(judge.encode(pair))) for pair in pairs
    ]
    table, source = derived_table(
        name, judge, (1, judge.ratings, judge.rating_ids, asked, *given), compute
    )
    table = table[columns]
    table.attrs = {"judge": judge.name, "source": source}
    return table
