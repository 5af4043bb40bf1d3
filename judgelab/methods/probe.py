"""A linear probe on the residual stream that tells errors from harmless edits.

It reads the edited text's run alone, as a judge in use has no clean twin. It is a logistic
regression on standardised states, and each fifth of the documents is scored by one that was fitted
on the other four.
"""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from judgelab.corpus.pairs import HARMLESS, check_texts
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.token_pair import TokenPair
from judgelab.methods.bootstrap import Estimate, auc, recompute
from judgelab.methods.score import EMITTED, MISSED, ratings_of, with_outcome
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import Method, SomePairs, as_list, sweep
from judgelab.sweep.shipped import UNSHIPPED
from judgelab.sweep.store import rounded

FOLDS = 5
PENALTY = 0.01
"""Scikit-learn's C. It is strong, as there are fewer pairs than dimensions."""


def _read(runner: Runner, pair: TokenPair, at: str) -> pd.DataFrame:
    positions = np.array((at == "edit" and pair.edited) or [len(pair.corrupt) - 1])
    _, reading, contrast = runner.read_pair(pair, start=int(positions[0]))
    stream = reading.stream[:, (positions - reading.start).tolist()].float().mean(1)
    state = rounded(stream.cpu().numpy()).astype("<f4").tobytes()
    return pd.DataFrame([{"state": state, **ratings_of(runner.judge, contrast)}])


def _auc(rows: pd.DataFrame, scores: np.ndarray) -> Estimate:
    is_error = rows.is_error.to_numpy()
    own = scores[rows.index]
    return Estimate(recompute(rows, lambda drawn: auc(is_error[drawn], own[drawn])))


def probe(
    judge: Judge,
    pairs: SomePairs,
    at: str = "edit",
    *,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per `layer` (-1 is the embedding) and kind of `errors`: "all", or the "missed" ones.

    `auc`, `low` and `high` are the probe's on held-out documents, and `rating_auc`, `rating_low`
    and `rating_high` those of the judge's own rating. `at` is "edit" (the mean over the edited
    tokens) or "last". Errors count if a harmless edit has their criterion, which the prompt names.
    """
    if at not in ("edit", "last"):
        raise JudgelabError(f"Use at='edit' or 'last', not {at!r}.")
    given = as_list(pairs)
    check_texts(given, "Fit a probe")
    criteria = {pair.criterion for pair in given if pair.attack == HARMLESS}
    kept = [pair for pair in given if pair.criterion in criteria]
    harmless = {pair.document_id for pair in kept if pair.attack == HARMLESS}
    errors = {pair.document_id for pair in kept if pair.attack != HARMLESS}
    if len(harmless & errors) < FOLDS:
        raise JudgelabError(
            f"A probe needs {FOLDS} documents that have an error and a harmless edit under one "
            f"criterion, and there are {len(harmless & errors)}. Use load_pairs(control=True)."
        )
    settings = {"version": 1, "at": at}
    method = Method(f"{UNSHIPPED}-probe", settings, ["state", *EMITTED], partial(_read, at=at))
    rows = with_outcome(sweep(method, judge, kept, None, 0, engine, progress), judge)
    rows["is_error"] = rows.attack != HARMLESS
    states = np.frombuffer(b"".join(rows.state), "<f4").reshape(len(rows), judge.layers + 1, -1)

    tested = {"all": rows, "missed": rows[~rows.is_error | (rows.outcome == MISSED)]}
    ratings = {name: _auc(part, -rows.corrupt.to_numpy()) for name, part in tested.items()}
    model = make_pipeline(StandardScaler(), LogisticRegression(C=PENALTY, max_iter=1000))
    folds = {"groups": rows.document_id, "cv": GroupKFold(FOLDS), "method": "decision_function"}
    found = []
    for layer, features in enumerate(states.transpose(1, 0, 2).astype(float), -1):
        scores = cross_val_predict(model, features, rows.is_error, **folds)
        for name, part in tested.items():
            ours = _auc(part, scores)
            own = ratings[name]
            count = part.is_error.sum()
            found.append((layer, name, count, ours.value, *ours.interval, own.value, *own.interval))
    columns = ["layer", "errors", "count", "auc", "low", "high"]
    table = pd.DataFrame(found, columns=[*columns, "rating_auc", "rating_low", "rating_high"])
    table.attrs = rows.attrs
    return table
