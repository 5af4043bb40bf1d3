"""Score both texts of each pair: the expected rating, and the rating that the judge would write."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from torch import Tensor

from judgelab.corpus.pairs import Pair
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast
from judgelab.sweep.driver import LABELS, Method, Runner, sweep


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


DETECTED, MISSED, AT_FLOOR = "detected", "missed", "at the lowest score"
EMITTED = ["clean_emitted", "corrupt_emitted"]


def ratings_of(judge: Judge, clean: Tensor, corrupt: Tensor) -> dict[str, float]:
    """From two runs' logits: the columns of `EMITTED` and of `BASELINE`."""
    contrast = Contrast(judge, clean, corrupt)
    tops = (judge.ratings[int(side.argmax())] for side in (contrast.clean, contrast.corrupt))
    return dict(zip(EMITTED, tops, strict=True)) | contrast.baseline()


def _emit(runner: Runner, pair: Pair) -> pd.DataFrame:
    clean, corrupt = runner.judge.prompts(pair)
    before = runner.read_clean(clean, len(clean.ids) - 1)
    after = runner.engine.read(corrupt.ids, len(corrupt.ids) - 1)
    return pd.DataFrame([ratings_of(runner.judge, before.logits, after.logits)])


def rated(rows: pd.DataFrame, judge: Judge) -> pd.DataFrame:
    """The table of `emitted`, from a sweep's rows."""
    clean, corrupt = (rows[name].astype(int) for name in EMITTED)
    cases = [clean == judge.ratings[0], corrupt < clean]
    return rows[LABELS].assign(
        clean=rows.clean_expected,
        corrupt=rows.corrupt_expected,
        rating_mass=rows[["clean_mass", "corrupt_mass"]].min(axis=1),
        clean_emitted=clean,
        corrupt_emitted=corrupt,
        outcome=np.select(cases, [AT_FLOOR, DETECTED], MISSED),
    )


def emitted(
    judge: Judge, pairs: Iterable[Pair] | Pair, *, engine: str | None = None, progress: bool = True
) -> pd.DataFrame:
    """The table of `score`, with each side's likeliest rating, and the `outcome`.

    An edit is "detected" if that rating drops, and "missed" if not. Where the clean rating cannot
    drop, it is "at the lowest score".
    """
    method = Method("emitted", {"version": 1}, EMITTED, _emit)
    return rated(sweep(method, judge, pairs, "expected", 0, engine, progress), judge)
