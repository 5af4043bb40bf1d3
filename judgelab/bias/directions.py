"""Six estimators of the direction in which a cue moves the last position's state h.

A pair is *effective* if its score moves the cue's way by `delta` or more. Family one summarises
the effective pairs' displacements, h(cued) - h(uncued). Family two is the normal of the plane
between the uncued states and the *core*: the effective cued states whose Mahalanobis distance
from the uncued ones is beyond the 95th percentile of the uncued states' own. Each distance is from
a cloud that leaves out a fifth of the questions, its own among them. Both the distance and the
plane are taken in a PCA space of the training states. (Dev states would look too near in that
space, and let every pair into the core.) A `delta` of 0 keeps every pair as effective and in the
core. Each direction is turned along the mean displacement.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from scipy.optimize import minimize
from sklearn.covariance import LedoitWolf
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from judgelab.bias.activations import Activations
from judgelab.bias.answers import DEV, TEST, TRAIN
from judgelab.errors import JudgelabError
from judgelab.files import load_json, save_json
from judgelab.methods.bootstrap import DRAWS, drawn_rows, resample, summarise

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """`vector` is made a unit vector. `scale` is the mean norm of the states that it came from."""

    name: str
    layer: int
    vector: np.ndarray
    estimator: str = ""
    scale: float = 1.0

    def __post_init__(self) -> None:
        vector = np.asarray(self.vector, float)
        if vector.ndim != 1 or not 0 < np.linalg.norm(vector) < np.inf:
            raise JudgelabError("a direction's vector must be a list of finite numbers, not all 0")
        object.__setattr__(self, "vector", vector / np.linalg.norm(vector))

    def __repr__(self) -> str:
        how = f", by {self.estimator}" if self.estimator else ""
        return f"Direction({self.name!r} in layer {self.layer}{how})"

    def save(self, path: str | Path) -> None:
        """As JSON, which `load_direction` reads."""
        save_json(path, {"format": FORMAT, **vars(self), "vector": self.vector.tolist()})


@dataclass
class _SavedDirection:
    name: str
    layer: int
    vector: list[float]
    estimator: str
    scale: float


def load_direction(path: str | Path) -> Direction:
    try:
        return Direction(**vars(load_json(_SavedDirection, path, FORMAT)))
    except (OSError, ValueError) as error:
        raise JudgelabError(
            f"Cannot read the direction {path}: {error}. Name a file that Direction.save wrote."
        ) from None


FAMILIES = (("mean", "median", "pca"), ("lda", "classifier", "svm"))
FEWEST = 8
"""Pairs that a direction needs. A resample of them needs only two."""
SPACE = 32
"""Dimensions of the PCA space."""


def geometric_median(points: np.ndarray) -> np.ndarray:
    """The point with the least mean distance to the others."""
    size = np.linalg.norm(points, axis=1).mean()

    def distance(centre: np.ndarray) -> tuple[float, np.ndarray]:
        gaps = centre - points / size
        lengths = np.linalg.norm(gaps, axis=1, keepdims=True).clip(1e-12)
        return lengths.mean(), (gaps / lengths).mean(0)

    return size * minimize(distance, points.mean(0) / size, jac=True, method="L-BFGS-B").x


def components(points: np.ndarray, count: int) -> np.ndarray:
    """The top principal components about the origin, so that a common shift is one of them."""
    svd = TruncatedSVD(min(count, *points.shape), n_iter=7, random_state=0)
    with np.errstate(invalid="ignore", divide="ignore"):  # equal points have no variance
        return svd.fit(points).components_


def tuned_logistic(train: tuple[Any, Any], dev: tuple[Any, Any]) -> Any:
    """Fitted on (features, labels), with the L2 penalty that has the least log loss on `dev`."""
    strengths = (0.01, 0.1, 1, 10, 100) if len(set(dev[1])) == 2 else (1,)
    models = [LogisticRegression(C=c, max_iter=1000).fit(*train) for c in strengths]
    if len(models) == 1:
        return models[0]
    return min(models, key=lambda model: log_loss(dev[1], model.predict_proba(dev[0])))


def way(rows: pd.DataFrame) -> int:
    """The sign of one cue's expected shift. A control has none, and gets its observed one."""
    return int(rows.polarity.iloc[0]) or (1 if (rows.corrupt - rows.clean).mean() > 0 else -1)


class Evidence:
    """One cue's training pairs in one layer. `table` marks the `effective` ones and the `core`."""

    def __init__(self, states: Activations, cue: str, layer: int, delta: float = 1.0) -> None:
        table = states.table
        if cue not in set(table.cue):
            raise JudgelabError(f"There is no cue {cue!r}. Use {', '.join(table.cue.unique())}.")
        table = table[table.cue == cue]
        train, dev = (table[table.split == split] for split in (TRAIN, DEV))
        sign = way(train) if len(train) else 0
        train, dev = (
            rows.assign(
                effective=(sign * (rows.corrupt - rows.clean) >= delta) | (not delta),
                core=False,
                first=~rows.answer_id.duplicated(),
            )
            for rows in (train, dev)
        )
        self.table = train
        self.cue = cue
        self.layer = layer
        self.clean, self.cued = states.of(train, layer)
        self.scale = float(np.linalg.norm(self.clean, axis=1).mean()) if len(train) else np.nan
        if train.effective.sum() >= FEWEST and train.document_id.nunique() > 2 and len(dev):
            self._find_core(dev, *states.of(dev, layer), delta)
        self._kinds = {kind: train[kind].to_numpy() for kind in ("first", "effective", "core")}

    def _find_core(self, dev: pd.DataFrame, clean: Any, cued: Any, delta: float) -> None:
        both = np.vstack([self.clean[self.table["first"]], self.cued])
        pca = PCA(min(SPACE, len(both) - 1, both.shape[1]), svd_solver="full").fit(both)
        self._axes = pca.components_
        spread = np.sqrt(pca.explained_variance_.mean())
        self._clean, self._cued, clean, cued = (
            pca.transform(h) / spread for h in (self.clean, self.cued, clean, cued)
        )
        first = self.table["first"].to_numpy()
        far = np.empty((2, len(self.table)))
        folds = pd.factorize(self.table.document_id, sort=True)[0] % 5
        for fold in set(folds):
            cloud = LedoitWolf().fit(self._clean[first & (folds != fold)])
            left_out = folds == fold
            far[:, left_out] = [cloud.mahalanobis(h[left_out]) for h in (self._clean, self._cued)]
        uncued, own = np.sqrt(far)
        beyond = (own > np.quantile(uncued[first], 0.95)) | (not delta)
        self.table["core"] = self.table.effective & beyond
        if self.table.core.any():
            train = _sides(self._clean[first], self._cued[self.table.core])
            self._penalty = tuned_logistic(
                train, _sides(clean[dev["first"]], cued[dev.effective])
            ).C

    def vectors(self, drawn: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Each estimator's unit vector, if it has enough pairs. `drawn` are places in `table`."""
        drawn = np.arange(len(self.table)) if drawn is None else drawn
        first, effective, core = (drawn[mask[drawn]] for mask in self._kinds.values())
        moves = self.cued[effective] - self.clean[effective]
        found = {}
        if self._kinds["effective"].sum() >= FEWEST and len(effective) > 1 and moves.any():
            summaries: list[Callable] = [
                lambda moves: moves.mean(0),
                geometric_median,
                lambda moves: components(moves, 1)[0],
            ]
            found = {name: f(moves) for name, f in zip(FAMILIES[0], summaries, strict=True)}
        if found and self._kinds["core"].sum() >= FEWEST and len(core) > 1:
            planes = (
                LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=LedoitWolf()),
                LogisticRegression(C=self._penalty, max_iter=1000),
                LinearSVC(dual=False),
            )
            sides = _sides(self._clean[first], self._cued[core])
            for name, plane in zip(FAMILIES[1], planes, strict=True):
                found[name] = plane.fit(*sides).coef_[0] @ self._axes
        return {k: v / np.copysign(np.linalg.norm(v), v @ found["mean"]) for k, v in found.items()}

    def directions(self) -> dict[str, Direction]:
        found = self.vectors().items()
        return {name: Direction(self.cue, self.layer, v, name, self.scale) for name, v in found}


def _sides(baseline: np.ndarray, core: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.vstack([baseline, core]), np.repeat([0, 1], [len(baseline), len(core)])


@threadpool_limits.wrap(limits=1)
def fit_directions(
    states: Activations, cue: str, layer: int, *, delta: float = 1.0
) -> dict[str, Direction]:
    """A cue's direction by each estimator that has enough pairs, from the train split."""
    evidence = Evidence(states, cue, layer, delta)
    if found := evidence.directions():
        return found
    raise JudgelabError(
        f"{cue} moves the score by {delta:g} in {evidence.table.effective.sum()} training pairs, "
        f"and a direction needs {FEWEST}. Add answers, or lower delta."
    )


def swaying_cues(scores: pd.DataFrame, delta: float = 1.0) -> list[str]:
    """The cues that have a direction to find, strongest first, from `Activations.table`.

    On the train and dev splits, such a cue moves the score its own way by clearly more than the
    neutral note moves it either way, and has enough effective pairs. A `delta` of 0 takes any cue.
    """
    rows = scores[scores.split.isin([TRAIN, DEV]) & (scores.polarity != 0)]
    rows = rows.assign(moved=rows.polarity * rows.change)
    leads = summarise(resample(rows, "moved", "cue") - resample(rows, "neutral", "cue").abs())
    effective = ((rows.moved >= delta) & (rows.split == TRAIN)).groupby(rows.cue).sum()
    if delta:
        leads = leads[(leads.low > 0) & (leads.cue.map(effective) >= FEWEST)]
    return list(leads.sort_values("mean", ascending=False).cue)


@threadpool_limits.wrap(limits=1)  # thousands of tiny fits are several times slower on more
@sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
def estimator_cosines(
    states: Activations, cue: str, layer: int, *, delta: float = 1.0
) -> pd.DataFrame:
    """Draws of the mean cosine `within` the two families of estimators, and `across` them.

    All six are fitted again on each bootstrap sample, with the core and the penalty as they were.
    """
    evidence = Evidence(states, cue, layer, delta)
    rows = {}
    couples = list(combinations(FAMILIES[0] + FAMILIES[1], 2))
    is_within = np.array([(a in FAMILIES[0]) == (b in FAMILIES[0]) for a, b in couples])
    for draw, drawn in drawn_rows(evidence.table):
        if set(found := evidence.vectors(drawn)) >= set(FAMILIES[1]):
            cosines = np.array([found[a] @ found[b] for a, b in couples])
            rows[draw] = cosines[is_within].mean(), cosines[~is_within].mean()
    return pd.DataFrame(rows.values(), list(rows), ["within", "across"], float).reindex(DRAWS)


COLUMNS = ["pair_id", "layer", "length", "norm_change", "top_1", "top_5", "nearest"]


def geometry(states: Activations, layers: list[int] | None = None) -> pd.DataFrame:
    """One row per test pair and layer, with its displacement's `length`.

    `norm_change` is how far the norm of h moves. `top_1` and `top_5` are the length within that
    many of the cue's principal components. `nearest` is the bias of the cue, of all but the
    controls, whose mean displacement has the highest cosine with it. Every pair counts, effective
    or not, so that a cue and a control are measured alike.
    """
    table = states.table
    parts = []
    trains = dict(iter(table[table.split == TRAIN].groupby("cue")))
    biases = {cue: rows.bias.iloc[0] for cue, rows in trains.items() if rows.polarity.iloc[0]}
    tests = table[(table.split == TEST) & table.cue.isin(list(trains))]
    for layer in (layers or states.layers) if biases else ():
        fitted = {cue: np.subtract(*states.of(rows, layer)[::-1]) for cue, rows in trains.items()}
        means = np.array([fitted[cue].mean(0) for cue in biases])
        for cue, rows in tests.groupby("cue"):
            clean, cued = states.of(rows, layer)
            moves = cued - clean
            inside = moves @ components(fitted[cue], 5).T
            vectors = moves, cued, clean, inside[:, :1], inside
            length, after, before, one, five = (np.linalg.norm(v, axis=1) for v in vectors)
            nearest = np.array(list(biases.values()))[cosine_similarity(moves, means).argmax(1)]
            values = rows.pair_id, layer, length, after - before, one, five, nearest
            parts.append(pd.DataFrame(dict(zip(COLUMNS, values, strict=True))))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COLUMNS)
