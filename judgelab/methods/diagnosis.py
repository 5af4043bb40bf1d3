"""Where inside a judge a missed error is lost.

For each criterion, place (`signals.py`) and layer, the *error direction* is the mean move of the
errors that the judge detects. A pair's z is its move along that direction, less the harmless
edits' mean, over their standard deviation. Only the layers count in which z tells detected errors
from harmless edits, each document under a direction fitted without it. A place shows an error if
its largest z there is beyond that of 95% of the harmless edits.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import HARMLESS
from judgelab.methods.emitted import DETECTED
from judgelab.methods.failure import auc
from judgelab.methods.signals import PLACES, Signals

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
