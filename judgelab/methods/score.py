"""Score both summaries of each pair."""

from collections.abc import Iterable

import pandas as pd

from judgelab.corpus.pairs import Pair
from judgelab.judges.judge import Judge
from judgelab.methods.metrics import Contrast
from judgelab.methods.sweep import LABELS, Method, Runner, sweep


def _compute(runner: Runner, pair: Pair) -> pd.DataFrame:
    clean, corrupt = runner.judge.prompts(pair)
    before = runner.read_clean(clean, len(clean.ids) - 1)
    after = runner.engine.read(corrupt.ids, len(corrupt.ids) - 1)
    return pd.DataFrame([Contrast(runner.judge, before.logits, after.logits).baseline()])


def score(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    *,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, with the expected rating of its `clean` and its `corrupt` summary.

    `rating_mass` is the probability that falls on the rating tokens, in the run with less.
    """
    method = Method("score", {"version": 1}, [], _compute)
    rows = sweep(method, judge, pairs, "expected", min_gap, engine, progress)
    return rows[LABELS].assign(
        clean=rows.clean_expected,
        corrupt=rows.corrupt_expected,
        rating_mass=rows[["clean_mass", "corrupt_mass"]].min(axis=1),
    )
