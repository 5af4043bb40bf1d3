"""The effect of a patch over many pairs. It is pooled, so that it needs no filter on the gap:

    effect = sum of sign(gap) * (patched - corrupt) / sum of |gap|

A plain mean of each pair's effect would be ruled by the pairs with the smallest gaps.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import digest
from judgelab.methods.bootstrap import resample


def every_other(documents: Iterable[str]) -> set[str]:
    """Half of the documents, by a hash of their ids."""
    return set(sorted(set(documents), key=digest)[::2])


def in_points(effects: pd.DataFrame) -> pd.DataFrame:
    """With patched - corrupt as the effect, to compare groups or models whose gaps differ."""
    return effects.assign(effect=effects.patched - effects.corrupt, weight=1.0)


def _weight(effects: pd.DataFrame) -> Any:
    if "weight" in effects or "clean" not in effects:
        return effects.get("weight", 1.0)
    return (effects.clean - effects.corrupt).abs()


def mean_effect(effects: pd.DataFrame, by: str | Sequence[str] = ()) -> Any:
    """Draws of the pooled effect, from rows of `trace`, `patch` or `knockout`."""
    rows = effects.dropna(subset="effect")
    rows = rows.assign(weight=_weight(rows), moved=rows.effect * _weight(rows))
    return resample(rows, "moved", by) / resample(rows, "weight", by)


def absolute(effects: pd.DataFrame, by: str | Sequence[str]) -> pd.DataFrame:
    """With each group's effects turned so that their mean is the group's absolute effect.

    The absolute value of a noisy mean is too large. So each half of the documents takes its signs
    from the other half, and a group with no effect comes out near 0, on either side.
    """
    groups = [effects[name] for name in ([by] if isinstance(by, str) else by)]
    moved = (effects.effect * _weight(effects)).astype(float)
    is_first = effects.document_id.isin(every_other(effects.document_id))
    first = moved.where(is_first).groupby(groups).transform("sum")
    second = moved.where(~is_first).groupby(groups).transform("sum")
    return effects.assign(effect=effects.effect * np.sign(second.where(is_first, first)))
