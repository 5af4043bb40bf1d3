"""Statistics of heads. Frames are draws (`intervals`), with a column per (layer, head)."""

from itertools import product
from random import Random

import pandas as pd

from judgelab.judges.judge import Judge
from judgelab.methods.sites import Head
from judgelab.study.bootstrap import nothing, resample


def by_head(knockouts: pd.DataFrame) -> pd.DataFrame:
    """Each head's mean effect."""
    return resample(knockouts, "effect", ["layer", "head"])


def by_criterion(knockouts: pd.DataFrame, criteria: list[str]) -> list[pd.DataFrame]:
    """`by_head` for each criterion, under the same resamples of documents."""
    draws = resample(knockouts, "effect", ["criterion", "layer", "head"])
    names = draws.columns.get_level_values("criterion")
    return [draws.loc[:, names == name].droplevel("criterion", axis=1) for name in criteria]


def strongest(draws: pd.DataFrame, count: int) -> list[Head]:
    """The heads with the highest observed values."""
    return [(int(n), int(head)) for n, head in draws.iloc[0].dropna().nlargest(count).index]


def mean_of(draws: pd.DataFrame, heads: list[Head]) -> pd.Series:
    """The mean over those heads. One that is listed twice counts twice."""
    known = [head for head in heads if head in draws.columns]
    return draws[known].mean(axis=1, skipna=False) if known else nothing()


def random_heads(judge: Judge, count: int, draws: int = 30) -> list[list[Head]]:
    """Seeded groups of `count` heads, each from all of the judge's."""
    every, rng = list(product(range(judge.layers), range(judge.heads))), Random(0)
    return [rng.sample(every, min(count, len(every))) for _ in range(draws)]
