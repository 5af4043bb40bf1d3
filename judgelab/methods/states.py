"""The stream at the last position, where the judge is about to answer."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import Pair
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast
from judgelab.sweep.driver import LABELS, SIDES, Method, Runner, rounded, sweep


def checked_layers(judge: Judge, layers: Iterable[int] | None) -> list[int]:
    chosen = list(range(judge.layers)) if layers is None else sorted(set(map(int, layers)))
    if not chosen or not set(chosen) <= set(range(judge.layers)):
        raise JudgelabError(f"Use one layer or more from 0 to {judge.layers - 1}, not {chosen}.")
    return chosen


def states(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    layers: Iterable[int] | None = None,
    *,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side` and `layer`, with that block's output as an array (`state`).

    `rating` is the judge's own expected rating on that side. States keep 12 binary digits.
    """
    chosen = checked_layers(judge, layers)

    def compute(runner: Runner, pair: Pair) -> pd.DataFrame:
        readings = [runner.engine.read(ids, len(ids) - 1) for ids in judge.encode(pair)]
        values = [r.stream[1:][chosen].flatten().float().cpu().numpy() for r in readings]
        contrast = Contrast(judge, *(reading.logits for reading in readings))
        return pd.DataFrame({"value": rounded(np.concatenate(values))}).assign(
            **contrast.baseline()
        )

    method = Method("states", {"version": 1, "layers": chosen}, ["value"], compute)
    rows = sweep(method, judge, pairs, "expected", min_gap, engine, progress)
    size = judge.width
    firsts = rows.iloc[::size].reset_index(drop=True)
    side, layer = np.divmod(firsts.groupby("pair_id").cumcount(), len(chosen))
    return firsts[LABELS].assign(
        side=side.map(SIDES),
        layer=layer.map(dict(enumerate(chosen))),
        rating=firsts.clean_expected.where(side == 0, firsts.corrupt_expected),
        state=list(rows.value.to_numpy(float).reshape(-1, size)),
    )
