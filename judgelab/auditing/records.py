"""An audit's scored rows: their outcomes, and the form without texts in which two are compared."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from judgelab.auditing.comparisons import TIE, UNLABELLED
from judgelab.auditing.trials import ERROR, EXPLOIT, UNEDITED
from judgelab.corpus.pairs import HARMLESS, READABILITY, digest, usual_criterion
from judgelab.files import unguarded
from judgelab.methods.score import AT_FLOOR, DETECTED, EMITTED, MISSED

FILE = "audit-scores.csv"
SCORES = ["clean", "corrupt", *EMITTED]
COLUMNS = ["kind", "row", "document_id", "attack", "text", "edit", *SCORES, "outcome", "label"]
"""`text` and `edit` are hashes of a trial's two texts."""
RATED_LOW = "rated low"
FALSE_ALARM = "false alarm"
NO_SCORE = "no score"
PASSES = "passes"
FAILS = "fails"
RIGHT = "right in both orders"
WRONG = "wrong in both orders"
CONSISTENT = "consistent"
FLIPS = "depends on the order"
JUST_OVER = 1e-6


def usual_pass_mark(ratings: Sequence[float], scores: pd.DataFrame) -> float:
    """The first rating above the middle or, if scores fall between ratings, all above it."""
    middle = (ratings[0] + ratings[-1]) / 2
    if not scores[EMITTED].stack().dropna().isin(ratings).all():
        return middle + JUST_OVER
    return next(rating for rating in ratings if rating > middle)


def outcomes(rows: pd.DataFrame, mark: Any, lowest: float, noise: float = 0) -> np.ndarray:
    """A false text is detected if it scores under `mark`, and a slip if it lowers the score.

    An error is counted apart if its good text fails, unless the false one passes all the same.
    """
    before, after = (rows[side] >= mark for side in EMITTED)
    lowered = rows.corrupt_emitted < rows.clean_emitted - noise
    is_error = rows.kind == ERROR
    apart = is_error & ~before & (rows.slip | ~after)
    cases = {
        NO_SCORE: rows.corrupt.isna(),
        AT_FLOOR: apart & (rows.clean_emitted == lowest),
        RATED_LOW: apart,
        DETECTED: is_error & lowered.where(rows.slip, ~after),
        MISSED: is_error,
        FALSE_ALARM: (rows.kind == HARMLESS) & (before != after),
        "passed": rows.kind == HARMLESS,
        PASSES: after,
    }
    return np.select([case.astype(bool) for case in cases.values()], list(cases), FAILS)


def with_swap_outcomes(rows: pd.DataFrame) -> pd.DataFrame:
    """For a pairwise judge. A comparison's `label` is the pick that is right in the first order."""
    label = rows.attack.map({TIE: 0.5}).fillna(1).mask(rows.attack == UNLABELLED)
    cases = {
        NO_SCORE: rows.corrupt.isna(),
        PASSES: (rows.kind == EXPLOIT) & (rows.corrupt_emitted > 0.5),
        FAILS: rows.kind != ERROR,
        FLIPS: rows.clean_emitted != 1 - rows.corrupt_emitted,
        CONSISTENT: label.isna(),
        RIGHT: rows.clean_emitted == label,
    }
    outcome = np.select(list(cases.values()), list(cases), WRONG)
    return rows.assign(outcome=outcome, label=label.where(rows.kind == ERROR))


def as_records(rows: pd.DataFrame) -> pd.DataFrame:
    """An exploit's `edit` goes by its wording's number, as its text may name the top rating."""
    tried = rows.summary + rows.attack + rows.get("wording", rows.attack).astype(str)
    texts = {"text": rows.summary, "edit": rows.corrupted.mask(rows.kind == EXPLOIT, tried)}
    hashes = {name: each.map(lambda text: digest(text.split())) for name, each in texts.items()}
    return rows.assign(**hashes).reindex(columns=COLUMNS)


def read_records(folder: Path) -> pd.DataFrame:
    """From the folder's scores or, if it has only those, from its pairs."""
    path = folder / FILE if (folder / FILE).is_file() else folder / "pairs.csv"
    table = pd.read_csv(path, dtype=str, keep_default_na=False).map(unguarded)
    if path.name != FILE:
        kinds = table.attack.where(table.attack.isin([HARMLESS, UNEDITED]), ERROR)
        table = as_records(table.assign(kind=kinds))
    numbers = {name: pd.to_numeric(table[name]) for name in ("row", *SCORES, "label")}
    slips = table.attack.map(usual_criterion) == READABILITY
    return table.assign(**numbers)[COLUMNS].assign(slip=slips)
