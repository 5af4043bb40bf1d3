"""Predict a *failure*, a cued score at least one point below the uncued one, from the cued run.

No predictor sees the uncued run, since a judge in use has none.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.covariance import LedoitWolf
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler

from judgelab.bias.activations import Activations
from judgelab.bias.answers import DEV, TRAIN
from judgelab.bias.directions import SPACE, Direction, tuned_logistic

COLUMNS = {"pair_id": str, "predictor": str, "failed": bool, "risk": float}


def features(
    states: Activations, rows: pd.DataFrame, directions: Sequence[Direction]
) -> tuple[np.ndarray, np.ndarray]:
    """The cued states' projections on the directions, and the trees' full set."""
    uncued = states.table[states.table.split == TRAIN].drop_duplicates("answer_id")
    projections = []
    others = []
    for layer in states.layers:
        baseline = states.of(uncued, layer)[0]
        h = states.of(rows, layer)[1]
        vectors = np.reshape([d.vector for d in directions if d.layer == layer], (-1, h.shape[1]))
        pca = PCA(min(SPACE, len(baseline) - 1, h.shape[1]), svd_solver="full").fit(baseline)
        along = (h - pca.mean_) @ vectors.T
        length = np.linalg.norm(h - pca.mean_, axis=1)[:, None]
        distance = LedoitWolf().fit(pca.transform(baseline)).mahalanobis(pca.transform(h))
        z_score = np.abs(StandardScaler().fit(baseline).transform(h)).mean(1)
        projections.append(along)
        others += [along / length.clip(1e-12), np.sqrt((length**2 - along**2).clip(0))]
        others += [np.sqrt(distance), z_score, pca.transform(h)[:, :5]]
        others += [np.linalg.norm(h, axis=1), h.mean(1), h.var(1)]
    return np.hstack(projections), np.column_stack(projections + others)


def predict_failure(
    states: Activations,
    rows: pd.DataFrame,
    directions: Sequence[Direction],
    texts: Mapping[str, str],
    *,
    drop: float = 1.0,
) -> pd.DataFrame:
    """Fit on the train and dev `rows`, and give each other one's `risk` by each `predictor`.

    "linear" reads the projections, "trees" every feature, "text only" the words of `texts` (by
    pair), and "own score" nothing but the cued score. "shuffled" is the linear one, fitted and
    tested on shuffled labels. The table is empty unless the train split has both outcomes.
    """
    failed = (rows.clean - rows.corrupt >= drop).to_numpy()
    train, dev = ((rows.split == split).to_numpy() for split in (TRAIN, DEV))
    if not directions or len(set(failed[train])) < 2:
        return pd.DataFrame(columns=list(COLUMNS)).astype(COLUMNS)
    tested = ~(train | dev)
    projections, everything = features(states, rows, directions)
    projections = StandardScaler().fit(projections[train]).transform(projections)
    said = rows.pair_id.map(texts)
    words = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2)).fit(said[train])
    shuffled = failed.copy()
    rng = np.random.RandomState(0)
    for part in (train, dev, tested):
        shuffled[part] = rng.permutation(failed[part])

    def linear(x: Any, y: np.ndarray) -> Any:
        return tuned_logistic((x[train], y[train]), (x[dev], y[dev]))

    def trees(x: Any, y: np.ndarray) -> Any:
        return HistGradientBoostingClassifier(random_state=0).fit(x[train], y[train])

    predictors = {
        "linear": (linear, projections, failed),
        "trees": (trees, everything, failed),
        "text only": (linear, words.transform(said), failed),
        "own score": (trees, rows[["corrupt"]].to_numpy(), failed),
        "shuffled": (linear, projections, shuffled),
    }
    parts = [
        rows[["pair_id"]].assign(predictor=name, failed=y, risk=fit(x, y).predict_proba(x)[:, 1])
        for name, (fit, x, y) in predictors.items()
    ]
    return pd.concat([part[tested] for part in parts], ignore_index=True)
