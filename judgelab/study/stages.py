"""The statistics of Beyond Scores that several notebooks share. Each gives draws (`intervals`)."""

import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.study.bootstrap import argmax, nothing, resample


def in_points(effects: pd.DataFrame) -> pd.DataFrame:
    """With patched - corrupt as the effect, to compare groups or models whose gaps differ."""
    return effects.assign(effect=effects.patched - effects.corrupt)


def by_layer(table: pd.DataFrame, value: str) -> pd.DataFrame:
    """The mean of `value`, with a column per layer."""
    return resample(table, value, "layer").rename_axis(columns="layer")


def effect_sizes(effects: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """|mean effect| of attention and of the MLP, with a column per layer."""
    attn, mlp = (by_layer(effects[effects.component == part], "effect") for part in ("attn", "mlp"))
    return attn.abs(), mlp.abs()


def total(draws: pd.DataFrame, start: float = -1, stop: float = float("inf")) -> pd.Series:
    """The sum over layers from `start` up to, but without, `stop`."""
    if draws.columns.empty or pd.isna(start) or pd.isna(stop):
        return nothing()
    return draws.loc[:, [start <= layer < stop for layer in draws]].sum(axis=1, skipna=False)


def separation(effects: pd.DataFrame) -> pd.DataFrame:
    """For each boundary b: attention's share in layers < b, plus the MLPs' from b on, less 1."""
    attn, mlp = effect_sizes(effects)
    sums = {b: total(attn, stop=b) / total(attn) + total(mlp, b) / total(mlp) for b in attn}
    return pd.DataFrame(sums, attn.index).iloc[:, 1:] - 1


def boundary(effects: pd.DataFrame) -> pd.Series:
    """The first layer of the upper stage: the one with the greatest separation."""
    return argmax(separation(effects))


def layers_to_reach(sizes: pd.DataFrame, share: float) -> pd.Series:
    """How many layers, strongest first, make up `share` of the effect."""
    rank = sizes.rank(axis=1, ascending=False, method="first")
    short = [
        sizes.where(rank <= n, 0).sum(axis=1) < share * total(sizes) for n in range(rank.shape[1])
    ]
    return (nothing().fillna(0) + sum(short)).where(total(sizes) > 0)


def token_mass(lens: pd.DataFrame) -> pd.DataFrame:
    """The corrupt prompts' mean probability of all the tokens read, with a column per layer."""
    rows = lens[lens.side == "corrupt"]
    return by_layer(rows, "prob") * rows.rating.nunique()


def crystallization(lens: pd.DataFrame) -> pd.Series:
    """The layer that adds the most probability to the rating tokens."""
    return argmax(token_mass(lens).diff(axis=1))


def lens_ratings(lens: pd.DataFrame) -> pd.DataFrame:
    """For each prompt and layer, the `expected` and the `top` rating among the rating tokens."""
    if any(isinstance(rating, str) for rating in lens.rating.unique()):
        raise JudgelabError(
            "This needs a lens of ratings, not of words. Plot it with lens_by_layer."
        )
    keys = ["document_id", "pair_id", "side", "layer"]
    sums = lens.assign(weighted=lens.rating * lens.prob).groupby(keys)[["weighted", "prob"]].sum()
    top = lens.sort_values("prob", kind="stable").groupby(keys).rating.last()
    return pd.DataFrame({"expected": sums.weighted / sums.prob, "top": top}).reset_index()


def parting(lens: pd.DataFrame) -> pd.Series:
    """The first layer from which the mean clean-minus-corrupt gap stays at half its final size."""
    ratings = lens_ratings(lens)
    clean, corrupt = (
        by_layer(ratings[ratings.side == s], "expected") for s in ("clean", "corrupt")
    )
    gap = clean - corrupt
    if gap.columns.empty:
        return nothing()
    wide = gap.div(gap.iloc[:, -1], axis=0) >= 0.5
    stays = wide.iloc[:, ::-1].cummin(axis=1).iloc[:, ::-1]
    return argmax(stays.astype(float).where(stays))
