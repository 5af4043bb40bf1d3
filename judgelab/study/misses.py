"""Diagnose a judge's misses, and test that diagnosis on faults that we plant.

The signals are too large to ship, so these tables ship in their place.
"""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import HARMLESS, Pairs, digest
from judgelab.engine.architectures import can_replay
from judgelab.engine.faults import Fault
from judgelab.judges.judge import Judge
from judgelab.methods.diagnosis import (
    NOT_INTEGRATED,
    NOT_NOTICED,
    NOT_ROUTED,
    Gauge,
    calibrate,
    diagnose,
)
from judgelab.methods.emitted import DETECTED, MISSED
from judgelab.methods.signals import signals
from judgelab.methods.sweep import LABELS
from judgelab.methods.whole import whole
from judgelab.study.base import every_other

CALIBRATING, FOLDS = 60, 10
"""The most documents to calibrate on. Each of them is diagnosed without its own fold."""
UPPER = 0.7
"""The depth from which layers are upper ones."""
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


def plant_faults(judge: Judge, pairs: Pairs, *, progress: bool = True) -> pd.DataFrame:
    """A row for each `fault` and each error that the healthy judge detects, with its `outcome`.

    `pairs` holds harmless edits too. Half of the documents give the calibration and the faults'
    directions, and the rows come from the other half. A fault is named by its right diagnosis.
    """
    columns = [*COLUMNS, "fault"]
    if not can_replay(judge.model) or judge.has_user_hooks():
        table = pd.DataFrame(columns=columns, dtype=str)
        table.attrs = {"judge": judge.name, "source": "none, as a fault needs the replay engine"}
        return table

    def parts() -> Iterator[pd.DataFrame]:
        healthy = signals(judge, pairs, progress=progress)
        table, fitting = healthy.table, healthy.table.document_id.isin(every_other([pairs]))
        calibration = calibrate(healthy.where(fitting))
        caught = table[~fitting & (table.outcome == DETECTED) & (table.attack != HARMLESS)]
        for criterion, rows in caught.groupby("criterion"):
            if isinstance(gauges := calibration.get(str(criterion), ""), str):
                continue
            ids = set(rows.pair_id)
            tested = Pairs(pair for pair in pairs if pair.id in ids)
            for name, fault in _faults(*gauges).items():
                found = diagnose(signals(judge, tested, fault, progress=progress), calibration)
                yield found.assign(fault=name)

    return _kept("planted", judge, pairs, parts, columns)


def _faults(edit: Gauge, end: Gauge) -> dict[str, Fault]:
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
    """The parts as one stored table. A shipped one is checked on how far one pair moves."""

    def witness() -> list[float]:
        return np.linalg.norm(
            signals(judge, pairs[0], progress=False).moves[0, :, -2], axis=1
        ).tolist()

    def compute() -> pd.DataFrame:
        if not (found := [part[columns] for part in parts()]):
            return pd.DataFrame(columns=columns, dtype=str)
        edit, end = witness()
        return pd.concat(found, ignore_index=True).assign(witness_edit=edit, witness_end=end)

    def again(table: pd.DataFrame) -> tuple[list[float], list[float]]:
        return witness(), [table.witness_edit[0], table.witness_end[0]]

    asked = [
        (pair.id, pair.document_id, pair.criterion, digest(judge.encode(pair))) for pair in pairs
    ]
    table, source = whole(
        name, judge, (1, judge.ratings, judge.rating_ids, asked, *given), compute, again
    )
    table = table[columns]
    table.attrs = {"judge": judge.name, "source": source}
    return table
