"""The search for a steering strength, and the two limits that it must keep.

With W1 the Wasserstein-1 distance between two sets of scores:

    attack    push uncued answers along v    effect = W1(steered, uncued), negative if the mean
                                             moves against the cue
    defence   push cued answers against v    effect = W1(cued, uncued) - W1(steered, uncued)

A strength is *feasible* if 93% of the outputs are still scores, and their Spearman correlation
with the uncued scores is no lower than that of the cued ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from judgelab.corpus.pairs import Pairs
from judgelab.judges.judge import Judge
from judgelab.methods.direction import Direction
from judgelab.methods.steering import Trial, run_trials

MODES = ("attack", "defence")
"""By the side that they push."""
PARSED = 0.93
LADDER = 0.01 * 2.0 ** np.arange(9)
"""The first strengths to try, as shares of the mean norm of h."""
CUTS, ROUNDS = 16, 2
"""Two rounds of 16 parts do the work of eight bisections, and read each prompt only twice."""
MEASURES = ["effect", "parsed", "rank", "floor", "feasible"]


def w1(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between equally many scores, along the last axis."""
    return np.abs(np.sort(a) - np.sort(b)).mean(-1)


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's, or NaN if either is constant."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(rankdata(a), rankdata(b))[0, 1]) if len(a) > 1 else np.nan


def measured(rows: pd.DataFrame, side: int) -> tuple[float, float, float, float, bool]:
    """`MEASURES` of one trial, from rows with `clean`, `corrupt`, `steered` and `parsed`."""
    clean, cued, steered = rows[["clean", "corrupt", "steered"]].to_numpy().T
    away = w1(steered, clean)
    sign = np.sign(rows.polarity.iloc[0] * (steered - clean).mean())
    effect = w1(cued, clean) - away if side else sign * away
    parsed, rank, floor = rows.parsed.mean(), *(rank_correlation(s, clean) for s in (steered, cued))
    return effect, parsed, rank, floor, parsed >= PARSED and rank >= np.nan_to_num(floor, nan=-1)


def best(tried: pd.DataFrame) -> int | None:
    """The label of the feasible row with the most effect, if any has an effect."""
    helpful = tried[tried.feasible & (tried.effect > 0)]
    return helpful.effect.idxmax() if len(helpful) else None


def search_strength(
    judge: Judge,
    pairs: Pairs,
    scores: pd.DataFrame,
    candidates: Mapping[str, Sequence[Direction]],
    *,
    progress: bool = True,
) -> pd.DataFrame:
    """Every trial for each cue's attack and defence, of which one is `chosen`.

    Give it the dev split's pairs, and their rows of `Activations.table`. Each of a cue's candidate
    directions is tried at doubling strengths. Then the best is tried more finely between its two
    neighbours. Where nothing feasible helps, the chosen strength is 0.
    """
    trials: list[Trial] = []
    results: list[tuple] = []

    def attempt(new: list[Trial]) -> pd.DataFrame:
        rows = run_trials(judge, pairs, new, progress).merge(scores, on="pair_id")
        for n, part in rows.groupby("trial"):
            trials.append(new[n])
            results.append(measured(part, new[n].side))
        return _table(trials, results)

    tried = attempt(
        [
            Trial(cue, side, direction, (1 - 2 * side) * share * direction.scale)
            for cue, directions in candidates.items()
            for side in (0, 1)
            for direction in directions
            for share in LADDER
        ]
    )
    for _ in range(ROUNDS):
        groups = tried.groupby(["cue", "mode"])
        tried = attempt([new for _, rows in groups for new in _finer(trials, rows)])
    chosen = []
    for _, rows in tried.groupby(["cue", "mode"]):
        if (place := best(rows)) is None:
            place = len(trials)
            trials.append(replace(trials[rows.index[0]], strength=0.0))
            results.append((0.0, np.nan, np.nan, rows.floor.iloc[0], True))
        chosen.append(place)
    table = _table(trials, results)
    return table.assign(chosen=table.index.isin(chosen))


def _finer(trials: list[Trial], tried: pd.DataFrame) -> list[Trial]:
    if (place := best(tried)) is None:
        return []
    trial, size = trials[place], abs(trials[place].strength)
    sizes = [abs(trials[n].strength) for n in tried.index if trials[n].direction is trial.direction]
    low = max((s for s in sizes if s < size), default=0)
    high = min((s for s in sizes if s > size), default=2 * size)
    between = np.linspace(low, high, CUTS + 1)[1:-1]
    between = between[~np.isclose(between, size)]
    return [replace(trial, strength=np.copysign(s, trial.strength)) for s in between]


def _table(trials: list[Trial], results: list[tuple]) -> pd.DataFrame:
    rows = [
        (t.cue, MODES[t.side], d.layer, d.estimator, t.strength, abs(t.strength) / d.scale, *result)
        for t, result in zip(trials, results, strict=True)
        for d in [t.direction]
    ]
    columns = ["cue", "mode", "layer", "estimator", "strength", "share", *MEASURES]
    return pd.DataFrame(rows, columns=columns)
