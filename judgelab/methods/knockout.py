"""Knockout: in the corrupt run, remove one attention head's output.

    effect = (patched - corrupt) / (clean - corrupt)

A positive effect means that the head was holding the rating away from the clean one. At all
positions an exact knockout costs about half a forward pass, so heads are first ranked by

    patched - corrupt = sum over positions of (replacement - output) . gradient

which takes one backward pass for them all. `metrics.py` defines the measures and the filters.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

from judgelab.corpus.pairs import Pair
from judgelab.engine.interface import Reading
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import (
    METRICS,
    Contrast,
    dropped_by_both,
    effect_columns,
    gradient_version,
)
from judgelab.methods.ablation import Ablation, Head, checked_heads
from judgelab.sweep.driver import LABELS, Method, Rows, Runner, as_pairs, sweep

_HEAD = ["layer", "head"]
_COLUMNS = [*_HEAD, *(f"patched_{metric}" for metric in METRICS)]


@dataclass(frozen=True)
class _Knocker:
    """Exact, unless `estimated` names the metric whose gradient is to stand in."""

    ablation: Ablation
    heads: list[Head]
    min_gap: float
    estimated: str | None = None

    def method(self, judge: Judge) -> Method:
        version = gradient_version(judge) if self.estimated else 1
        settings: dict[str, object] = {
            "version": version,
            "heads": self.heads,
            "min_gap": self.min_gap,
        }
        settings |= {"estimated": self.estimated, **self.ablation.settings}
        kind = "gradient" if self.estimated else self.ablation.at
        return Method(f"knockout-{kind}", settings, _COLUMNS, self)

    def __call__(self, runner: Runner, pair: Pair) -> Rows:
        self.ablation.values(runner)
        clean, corrupt = runner.judge.prompts(pair)
        before = runner.read_clean(clean, len(clean.ids) - 1)
        after = self.ablation.read(runner, corrupt.ids)
        contrast = Contrast(runner.judge, before.logits, after.logits)
        baseline = contrast.baseline()
        if dropped_by_both(baseline, self.min_gap):
            return pd.DataFrame([dict.fromkeys(_COLUMNS, np.nan) | baseline])

        columns = (
            dict.fromkeys(_COLUMNS, np.nan)
            | dict(zip(_HEAD, np.array(self.heads, float).T, strict=True))
            | baseline
        )
        if metric := self.estimated:
            moves = self._first_order(runner, corrupt.ids, after, contrast, metric)
            return pd.DataFrame(
                columns | {f"patched_{metric}": baseline[f"corrupt_{metric}"] + moves}
            )
        shifts = runner.engine.defer(
            corrupt.ids, self.ablation.each(runner, corrupt.ids, self.heads)
        )
        return lambda: pd.DataFrame(columns | contrast.patched(shifts()))

    def _first_order(
        self, runner: Runner, ids: list[int], reading: Reading, contrast: Contrast, metric: str
    ) -> np.ndarray:
        slopes = runner.engine.gradients(ids, partial(contrast.measure, metric))
        means, sums = self.ablation.values(runner), []
        for layer, outputs in enumerate(reading.outputs["head"]):
            change = (0.0 if means is None else means[layer]) - outputs.float()
            sums.append((change * slopes[layer]).sum((0, 2)))
        return torch.stack(sums).cpu().double().numpy()[tuple(np.array(self.heads).T)]


def knockout(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    at: str = "last",
    *,
    heads: Iterable[Head] | None = None,
    ablation: str = "zero",
    reference: Iterable[Pair] | Pair | None = None,
    exact: bool = False,
    top: int = 10,
    metric: str = "expected",
    min_gap: float = 0.05,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and head, with the metric's `clean`, `corrupt` and `patched` values.

    `at="last"` removes a head at the last position, exactly. `at="all"` removes it everywhere:
    exactly for the `top` heads by the size of their mean `estimate`, and for the others by that
    estimate. The `exact` column tells them apart, and `exact=True` skips the estimate.
    `ablation="mean"` puts in a head's mean over the `reference` pairs, by default `pairs`.
    """
    pairs, chosen = as_pairs(pairs), checked_heads(judge, heads)
    removal = Ablation(judge, at, ablation, pairs if reference is None else as_pairs(reference))
    if not chosen:
        raise JudgelabError("Give heads as a list of one (layer, head) or more, or leave it out.")
    if top < 0:
        raise JudgelabError(f"top is the number of exact heads: use 0 or more, not {top}.")

    def run(heads: list[Head], estimated: str | None = None) -> pd.DataFrame:
        method = _Knocker(removal, heads, float(min_gap), estimated).method(judge)
        rows = sweep(method, judge, pairs, metric, min_gap, engine, progress)
        table = rows[LABELS + _HEAD].astype(dict.fromkeys(_HEAD, int))
        table = table.assign(**effect_columns(rows, metric))
        return table.assign(exact=not estimated, estimate=table.effect if estimated else np.nan)

    if at == "last" or exact:
        return run(chosen)
    table = run(checked_heads(judge, None), estimated=metric)
    table = table[table.set_index(_HEAD).index.isin(chosen)].reset_index(drop=True)
    if best := sorted(table.groupby(_HEAD).effect.mean().abs().fillna(0).nlargest(top).index):
        keys, columns = ["pair_id", *_HEAD], ["patched", "effect"]
        known = table[keys].merge(run(checked_heads(judge, best)), how="left", on=keys)
        table["exact"] = known.exact.notna()
        table.loc[table.exact, columns] = known.loc[table.exact, columns]
    return table
