"""The residual stream after each block, by default where the judge is about to answer."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.token_pair import TokenPair
from judgelab.methods.sites import checked_layers
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, SIDES, Method, SomePairs, by_side, sweep
from judgelab.sweep.shipped import UNSHIPPED
from judgelab.sweep.store import rounded


def _at_last(runner: Runner, pair: TokenPair, layers: list[int]) -> pd.DataFrame:
    """One row for each number, which a shipped table can hold and be checked on."""
    before, after, contrast = runner.read_pair(pair)
    values = [r.stream[1:, -1][layers].flatten().float().cpu().numpy() for r in (before, after)]
    return pd.DataFrame({"value": rounded(np.concatenate(values))}).assign(**contrast.baseline())


def _positions(pair: TokenPair, at: str | int) -> list[list[int]]:
    """Of each side."""
    if at == "all":
        return [list(range(min(pair.first, len(ids) - 1), len(ids))) for ids in pair.sides]
    if isinstance(at, str):
        matches = (pair.counterparts[position] for position in pair.edited)
        return [sorted({match for match in matches if match is not None}), pair.edited]
    if not -(shorter := min(map(len, pair.sides))) <= at < shorter:
        raise JudgelabError(f"Pair {pair.id!r} has {shorter} tokens, and so no position {at}.")
    return [[at % len(ids)] for ids in pair.sides]


def _anywhere(runner: Runner, pair: TokenPair, layers: list[int], at: str | int) -> pd.DataFrame:
    positions = _positions(pair, at)
    rows = []
    before, after, contrast = runner.read_pair(pair, *(min(own, default=None) for own in positions))
    for side, reading in enumerate((before, after)):
        for position in positions[side]:
            found = rounded(
                reading.stream[1:, position - reading.start][layers].float().cpu().numpy()
            )
            rows += [
                (side, n, position, x.astype("<f4").tobytes())
                for n, x in zip(layers, found, strict=True)
            ]
    table = pd.DataFrame(rows, columns=["side", "layer", "position", "state"])
    return table.assign(**contrast.baseline()) if rows else pd.DataFrame([contrast.baseline()])


def states(
    judge: Judge,
    pairs: SomePairs,
    layers: Iterable[int] | None = None,
    *,
    at: str | int = "last",
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side` and `layer`, with that block's output as an array (`state`).

    `at` may also be a position (negative from the end), "edit" (each edited token) or "all" (each
    from the first difference on), and the table then has a `position`. `rating` is the judge's
    own expected rating on that side. States keep 12 binary digits.
    """
    chosen = checked_layers(judge, layers)
    at = int(at) if isinstance(at, np.integer) else at
    if not isinstance(at, int) and at not in ("last", "edit", "all"):
        raise JudgelabError(f"Use at='last', 'edit', 'all' or a position, not {at!r}.")
    settings = {"version": 1, "layers": chosen}
    if at == "last":
        method = Method("states", settings, ["value"], partial(_at_last, layers=chosen))
        numbers = sweep(method, judge, pairs, None, min_gap, engine, progress)
        rows = numbers.iloc[:: judge.width].reset_index(drop=True)
        place = ["layer"]
        side, layer = np.divmod(rows.groupby("pair_id").cumcount(), len(chosen))
        rows = rows.assign(side=side, layer=layer.map(dict(enumerate(chosen))))
        values = numbers.value.to_numpy(float)
    else:
        compute = partial(_anywhere, layers=chosen, at=at)
        place = ["layer", "position"]
        method = Method(
            f"{UNSHIPPED}-states", settings | {"at": at}, ["side", *place, "state"], compute
        )
        rows = sweep(method, judge, pairs, None, min_gap, engine, progress)
        rows = rows.dropna(subset="state").reset_index(drop=True)
        values = np.frombuffer(b"".join(rows.state), "<f4").astype(float)
    return rows[LABELS].assign(
        side=rows.side.map(SIDES),
        **{column: rows[column].astype(int) for column in place},
        rating=by_side(rows, rows.side),
        state=list(values.reshape(-1, judge.width)),
    )
