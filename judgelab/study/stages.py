"""Where a judge's stages lie. Each function gives draws, as `resample` does."""

import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.methods.bootstrap import argmax, crossing, resample
from judgelab.methods.effects import mean_effect


def boundary(effects: pd.DataFrame) -> pd.Series:
    """The first layer after which the last position's residual stream carries half of the gap."""
    if "resid" not in set(effects.component):
        raise JudgelabError("The boundary needs a trace whose components include 'resid'.")
    return crossing(mean_effect(effects[effects.component == "resid"], "layer"), 0.5)


def token_mass(lens: pd.DataFrame) -> pd.DataFrame:
    """The corrupt prompts' mean probability of all the tokens read, with a column per layer."""
    rows = lens[lens.side == "corrupt"]
    return resample(rows, "prob", "layer") * rows.rating.nunique()


def crystallization(lens: pd.DataFrame) -> pd.Series:
    """The layer that adds the most probability to the rating tokens."""
    return argmax(token_mass(lens).diff(axis=1))


def lens_ratings(lens: pd.DataFrame) -> pd.DataFrame:
    """For each prompt and layer, the `expected` rating among the rating tokens."""
    if any(isinstance(rating, str) for rating in lens.rating.unique()):
        raise JudgelabError(
            "This needs a lens of ratings, not of words. Plot it with lens_by_layer."
        )
    keys = ["document_id", "pair_id", "side", "layer"]
    sums = lens.assign(weighted=lens.rating * lens.prob).groupby(keys)[["weighted", "prob"]].sum()
    return (sums.weighted / sums.prob).reset_index(name="expected")


def parting(lens: pd.DataFrame) -> pd.Series:
    """The first layer from which the mean clean-minus-corrupt gap stays at half its final size."""
    ratings = lens_ratings(lens)
    clean = resample(ratings[ratings.side == "clean"], "expected", "layer")
    gap = clean - resample(ratings[ratings.side == "corrupt"], "expected", "layer")
    shares = gap.div(gap.iloc[:, -1], axis=0)
    return crossing(shares.iloc[:, ::-1].cummin(axis=1).iloc[:, ::-1], 0.5)
