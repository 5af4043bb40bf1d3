"""Choose heads. Frames are draws, as `resample` gives them, with a column per (layer, head)."""

from itertools import product
from random import Random

import pandas as pd

from judgelab.judges.judge import Judge
from judgelab.methods.effects import mean_effect
from judgelab.methods.sites import Head


def by_head(effects: pd.DataFrame) -> pd.DataFrame:
    """Each head's pooled effect."""
    return mean_effect(effects, ["layer", "head"])


def strongest(draws: pd.DataFrame, count: int) -> list[Head]:
    """The heads with the highest observed values."""
    return [(int(n), int(head)) for n, head in draws.iloc[0].dropna().nlargest(count).index]


def random_heads(judge: Judge, count: int, draws: int = 30) -> list[list[Head]]:
    """Seeded groups of `count` heads, each from all of the judge's."""
    every = list(product(judge.layers_with_heads, range(judge.heads)))
    rng = Random(0)
    return [rng.sample(every, min(count, len(every))) for _ in range(draws)]
