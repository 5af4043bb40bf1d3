"""Knockout: in the corrupt run, remove one attention head's output.

    effect = (patched - corrupt) / (clean - corrupt)

A positive effect means that the head was holding the rating away from the clean one. At all
positions an exact knockout costs about half a forward pass, so heads are first ranked by

    patched - corrupt = sum over positions of (replacement - output) . gradient

which takes one backward pass for them all. `judges/readout.py` defines the metrics and the filters.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from judgelab.engine.gradients import gradient_version
from judgelab.engine.interface import Reading
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Metric, effect_columns
from judgelab.judges.token_pair import TokenPair, readout_of
from judgelab.methods.ablation import Ablation
from judgelab.methods.sites import Head, checked_heads, with_heads
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, Method, Rows, SomePairs, as_list, sweep

_HEAD = ["layer", "head"]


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
        return Method(f"knockout-{kind}", settings, [*_HEAD, "patched"], self)

    def __call__(self, runner: Runner, pair: TokenPair) -> Rows:
        ids = pair.corrupt
        values = self.ablation.values(runner, pair, pair.corrupt)
        _, after, contrast = runner.read_pair(pair, start=self.ablation.start(ids))
        with_heads(runner.judge, after)
        if contrast.is_dropped(self.min_gap):
            return pd.DataFrame([contrast.baseline()])

        columns = dict(zip(_HEAD, np.array(self.heads, float).T, strict=True)) | contrast.baseline()
        if metric := self.estimated:
            gradients = runner.engine.gradients(ids, pair.readout.tokens, contrast.of_logits)
            patched = columns[f"corrupt_{metric}"] + self._first_order(after, values, gradients)
            return pd.DataFrame(columns | {f"patched_{metric}": patched})
        shifts = runner.engine.defer(ids, self.ablation.each(values, ids, self.heads), pair.readout)
        return lambda: pd.DataFrame(columns | contrast.patched(shifts()))

    def _first_order(
        self, reading: Reading, values: Tensor | None, gradients: Tensor
    ) -> np.ndarray:
        sums = []
        for layer, outputs in enumerate(reading.outputs["head"]):
            replacement = 0.0 if values is None else values[layer, : len(outputs)]
            sums.append(((replacement - outputs.float()) * gradients[layer]).sum((0, 2)))
        return torch.stack(sums).cpu().double().numpy()[tuple(np.array(self.heads).T)]


def knockout(
    judge: Judge,
    pairs: SomePairs,
    at: str = "last",
    *,
    heads: Iterable[Head] | None = None,
    ablation: str = "zero",
    reference: SomePairs | None = None,
    exact: bool = False,
    top: int = 10,
    metric: Metric = None,
    min_gap: float = 0.05,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and head, with the metric's `clean`, `corrupt` and `patched` values.

    `at="last"` removes a head at the last position, exactly. `at="all"` removes it everywhere:
    exactly for the `top` heads by their absolute mean `estimate`, and for the others by that
    estimate. The `exact` column tells them apart, and `exact=True` skips the estimate.
    `ablation="mean"` puts in a head's mean over the `reference` pairs, by default `pairs`, and
    "resample" its output on one of their prompts, from another document.
    """
    pairs = as_list(pairs)
    chosen = checked_heads(judge, heads)
    removal = Ablation(judge, at, ablation, pairs, reference)
    if not chosen:
        raise JudgelabError("Give heads as a list of one (layer, head) or more, or leave it out.")
    if top < 0:
        raise JudgelabError(f"top is the number of exact heads: use 0 or more, not {top}.")

    def run(heads: list[Head], estimated: str | None = None) -> pd.DataFrame:
        method = _Knocker(removal, heads, float(min_gap), estimated).method(judge)
        rows = sweep(method, judge, pairs, metric, min_gap, engine, progress)
        table = rows[LABELS + _HEAD].astype(dict.fromkeys(_HEAD, int))
        table = table.assign(**effect_columns(rows))
        return table.assign(exact=not estimated, estimate=table.effect if estimated else np.nan)

    if at == "last" or exact:
        return run(chosen)
    name = readout_of(judge, pairs[0], metric).metric if pairs else "expected"
    table = run(checked_heads(judge, None), estimated=name)
    table = table[table.set_index(_HEAD).index.isin(chosen)].reset_index(drop=True)
    if best := sorted(table.groupby(_HEAD).effect.mean().abs().fillna(0).nlargest(top).index):
        keys = ["pair_id", *_HEAD]
        columns = ["patched", "effect"]
        known = table[keys].merge(run(checked_heads(judge, best)), how="left", on=keys)
        table["exact"] = known.exact.notna()
        table.loc[table.exact, columns] = known.loc[table.exact, columns]
    return table
