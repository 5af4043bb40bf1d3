"""95% confidence intervals from 1,000 bootstrap samples of documents.

`resample` turns a table into *draws*: a frame whose row 0 holds the observed means and whose other
rows hold the means of one resample each. Any statistic worked out row by row is again a column of
draws, and `Estimate` reads its value and interval.

It is the Poisson bootstrap: how often a document is in each sample depends on its id alone. So any
two tables share their samples wherever they share documents, and their difference is paired.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest, rankdata, t

from judgelab.corpus.pairs import digest

RESAMPLES = 1000
DRAWS = pd.RangeIndex(RESAMPLES + 1, name="draw")
FEWEST = 5
"""Documents for an interval. One alone would give an interval of no width."""


def resample(table: pd.DataFrame, value: str, by: str | Sequence[str] = ()) -> Any:
    """Draws of the mean of `value`: a column for each group in `by`, or with none, a Series."""
    groups = [by] if isinstance(by, str) else list(by)
    if not groups:
        return _mean_draws(table.document_id, table[value].astype(float)).rename(value)
    if table.empty:
        return pd.DataFrame(index=DRAWS, columns=table.set_index(groups).index, dtype=float)
    cells = table.astype({value: float}).groupby(["document_id", *groups])[value]
    sums, counts = (part.unstack(groups, fill_value=0) for part in (cells.sum(), cells.count()))
    weights = _weights(sums.index)
    means = (weights @ sums) / (weights @ counts)
    means.iloc[1:, (counts.gt(0).sum() < FEWEST).to_numpy()] = np.nan
    return means.sort_index(axis=1)


def _mean_draws(documents: pd.Series, values: pd.Series) -> pd.Series:
    """An audit takes hundreds of these, and pandas' grouping is slow."""
    known = values.notna().to_numpy()
    codes, names = pd.factorize(documents[known])
    weights = _weights(names).to_numpy()
    with np.errstate(invalid="ignore"):
        means = weights @ np.bincount(codes, values[known]) / (weights @ np.bincount(codes))
    return pd.Series(means[: None if len(names) >= FEWEST else 1]).reindex(DRAWS)


def recompute(table: pd.DataFrame, statistic: Callable[[np.ndarray], float]) -> pd.Series:
    """Draws of any statistic. It gets the places of the rows that are drawn, with their repeats."""
    values = {draw: statistic(drawn) for draw, drawn in drawn_rows(table)}
    return pd.Series(values, dtype=float).reindex(DRAWS)


def drawn_rows(table: pd.DataFrame) -> Iterator[tuple[int, np.ndarray]]:
    """Each draw's number, and the places of its rows."""
    codes, documents = pd.factorize(table.document_id)
    counts = _weights(documents).to_numpy(int)[: None if len(documents) >= FEWEST else 1]
    for draw, row in enumerate(counts):
        if row.any():
            yield draw, np.arange(len(table)).repeat(row[codes])


@lru_cache(2**14)
def _times_drawn(document: str) -> np.ndarray:
    # RandomState's stream is frozen, so the intervals are the same under every NumPy.
    rng = np.random.RandomState(int(digest(document)[:8], 16))
    return np.append(1, rng.poisson(1, RESAMPLES)).astype(np.uint8)


def _weights(documents: pd.Index) -> pd.DataFrame:
    """How often each document is in each draw."""
    counts = np.reshape([_times_drawn(str(name)) for name in documents], (-1, len(DRAWS)))
    return pd.DataFrame(counts.T, DRAWS, documents, float)


def argmax(draws: pd.DataFrame) -> pd.Series:
    """Each draw's label of the largest column, or NaN where it has no numbers."""
    return draws.dropna(how="all").idxmax(axis=1).reindex(draws.index) if draws.size else nothing()


def crossing(draws: pd.DataFrame, level: float) -> pd.Series:
    """Each draw's label of the first column that reaches `level`, or NaN where none does."""
    return argmax(draws.clip(upper=level).where(draws >= level))


def pooled(draws: Sequence[pd.Series]) -> pd.Series:
    """One statistic under several random deals, as draws whose spread includes the deals' own."""
    deals = np.array([each.reindex(DRAWS) for each in draws], float)
    mixed = deals[DRAWS % len(deals), DRAWS]
    return pd.Series([deals[:, 0].mean(), *mixed[1:]], DRAWS)


def centred(draws: Any) -> Any:
    """Draws moved so that the resamples' median is the observed value. Their spread stays.

    A fit or a search on a resample sees fewer distinct documents, which shifts all its results.
    """
    moved = draws + draws.iloc[0] - draws.iloc[1:].median()
    moved.iloc[0] = draws.iloc[0]
    return moved


def nothing() -> pd.Series:
    """The draws of a statistic that the data do not define."""
    return pd.Series(np.nan, DRAWS)


def _interval(draws: pd.Series | pd.DataFrame) -> np.ndarray:
    """The low and the high end, of a Series or of each column.

    NaN if more samples miss the statistic than lie beyond one end.
    """
    resamples = draws.iloc[1:].astype(float)
    low = resamples.quantile(0.025, interpolation="lower")
    high = resamples.quantile(0.975, interpolation="higher")
    return np.where(resamples.isna().mean() > 0.025, np.nan, [low, high])


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A statistic with its interval. `style` is its format, such as ".0%"."""

    draws: pd.Series
    style: str = ".2f"
    at_least: tuple[float, float] = (math.inf, -math.inf)
    """The interval is widened to cover this one."""

    @property
    def value(self) -> float:
        return float(self.draws.iloc[0])

    @property
    def interval(self) -> tuple[float, float]:
        low, high = _interval(self.draws)
        return float(np.minimum(low, self.at_least[0])), float(np.maximum(high, self.at_least[1]))

    @property
    def low(self) -> float:
        return self.interval[0]

    @property
    def high(self) -> float:
        return self.interval[1]

    def __repr__(self) -> str:
        low, high = self.interval
        if math.isnan(self.value):
            return "undefined"
        if math.isnan(low):
            return f"{self.value:z{self.style}} [too few documents]"
        return f"{self.value:z{self.style}} [{low:z{self.style}}, {high:z{self.style}}]"


def is_clearly_positive(draws: pd.Series, documents: int, tests: float) -> bool:
    """A one-sided t-test at 2.5% for all `tests` together (Bonferroni), on the draws' spread."""
    if documents < FEWEST:
        return False
    error = draws.iloc[1:].std() * math.sqrt(documents / (documents - 1))
    return bool(draws.iloc[0] > t.isf(0.025 / tests, documents - 1) * error + 1e-9)


def summarise(draws: pd.DataFrame) -> pd.DataFrame:
    """One row per column of draws, with its `mean`, `low` and `high`."""
    rows = np.column_stack([draws.head(1).to_numpy().ravel(), *_interval(draws)])
    return pd.DataFrame(rows, draws.columns, ["mean", "low", "high"], float).reset_index()


def auc(truth: Any, score: Any) -> float:
    """The chance that a true case scores above a false one. NaN unless there are both."""
    truth = np.asarray(truth, bool)
    score = np.asarray(score, float)
    if truth.all() or not truth.any() or np.isnan(score).any():
        return np.nan
    misses = np.sort(score[~truth])
    beaten = [misses.searchsorted(score[truth], side) for side in ("left", "right")]
    return float(np.mean(beaten) / len(misses))  # a tie counts half


def w1(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between equally many scores, along the last axis."""
    return np.abs(np.sort(a) - np.sort(b)).mean(-1)


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's, or NaN if either is constant."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(rankdata(a), rankdata(b))[0, 1]) if len(a) > 1 else np.nan


def mean(rows: pd.DataFrame, values: pd.Series, style: str = ".2f") -> Estimate:
    return Estimate(_mean_draws(rows.document_id, values.reindex(rows.index).astype(float)), style)


def share(rows: pd.DataFrame, hits: pd.Series) -> Estimate:
    """The bootstrap gives 6 of 6 an interval of no width, so it is widened to Wilson's."""
    drawn = mean(rows, hits, ".0%")
    if math.isnan(drawn.low):
        return drawn
    wilson = binomtest(int(hits[rows.index].sum()), len(rows)).proportion_ci(method="wilson")
    return replace(drawn, at_least=(wilson.low, wilson.high))


def accuracy(scores: pd.DataFrame) -> Estimate:
    """The share of pairs whose clean summary rates higher. A tie is a miss."""
    scores = scores.reset_index(drop=True)
    return share(scores, scores.clean > scores.corrupt)
