"""The two measures of a rating, the paper's filters on pairs, and the effect of a patch.

With z the last position's logits:

    expected    X = sum of r * p(r), with p the softmax of z over the rating tokens alone
    logit_diff  X = z[top rating of the clean run] - z[top rating of the corrupt run]

    effect = (patched - corrupt) / (clean - corrupt)

An effect of 1 restores the clean rating, and 0 changes nothing. Effects are not clipped. Where
clean and corrupt are within 1e-6 of each other, which only `min_gap=0` lets through, it is NaN.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from judgelab.engine.tensors import sent
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge

Values = TypeVar("Values", Tensor, np.ndarray)
METRICS = ("expected", "logit_diff")
BASELINE = [
    *(f"{side}_{metric}" for metric in METRICS for side in ("clean", "corrupt")),
    *("clean_mass", "corrupt_mass", "rated", "flips"),
]


def finite(values: Values, what: str) -> Values:
    if not np.isfinite(np.asarray(values)).all():
        raise JudgelabError(f"The judge's {what} overflow. Use the dtype 'bfloat16' or 'float32'.")
    return values


def gradient_version(judge: Judge) -> int:
    """Of a sweep that takes gradients. Those of version 1 in float16 may have underflowed."""
    return 2 if judge.model.dtype == torch.float16 else 1


def expected_rating(logits: Tensor, ratings: list[int]) -> Tensor:
    return logits.softmax(-1) @ logits.new_tensor(ratings)


class Contrast:
    """The clean and the corrupt run of one pair, from their logits over the vocabulary."""

    def __init__(self, judge: Judge, clean: Tensor, corrupt: Tensor) -> None:
        logits, ids = torch.stack([clean, corrupt]), judge.rating_ids
        likeliest = logits.argmax(-1, keepdim=True).to(logits)
        parts = logits[:, sent(ids, logits.device)], logits.logsumexp(-1, keepdim=True), likeliest
        ratings, totals, likeliest = torch.cat(parts, 1).cpu().double().split([len(ids), 1, 1], 1)
        finite(ratings, "logits")
        self.ratings, (self.clean, self.corrupt) = judge.ratings, ratings
        self.mass = (ratings - totals).exp().sum(-1).clamp(max=1).tolist()
        self.rated = set(likeliest.flatten().tolist()) <= set(ids)

    def measure(self, metric: str, logits: Tensor) -> Tensor:
        """X for rating logits of shape [..., ratings]."""
        if metric == "expected":
            return expected_rating(logits, self.ratings)
        return logits[..., self.clean.argmax()] - logits[..., self.corrupt.argmax()]

    def patched(self, shifts: Tensor) -> dict[str, np.ndarray]:
        """Both measures of the corrupt run, with each of the `shifts` of its rating logits."""
        return {
            f"patched_{m}": self.measure(m, self.corrupt + finite(shifts, "patched logits")).numpy()
            for m in METRICS
        }

    def baseline(self) -> dict[str, Any]:
        """All that the filters need, under the names in `BASELINE`."""
        values = [self.measure(m, z).item() for m in METRICS for z in (self.clean, self.corrupt)]
        flips = bool(self.clean.argmax() != self.corrupt.argmax())
        return dict(zip(BASELINE, [*values, *self.mass, self.rated, flips], strict=True))


def check_filter(metric: str, min_gap: float) -> None:
    if metric not in METRICS:
        raise JudgelabError(f"Unknown metric {metric!r}. Use 'expected' or 'logit_diff'.")
    if not min_gap >= 0:
        raise JudgelabError(f"min_gap is {min_gap}. Use 0, which keeps every pair, or more.")


def why_dropped(baseline: Mapping[str, Any], metric: str, min_gap: float) -> str | None:
    """The first of the paper's filters that a pair fails, if any."""
    if min_gap == 0:
        return None
    if not baseline["rated"]:
        return "the likeliest token is not a rating"
    if metric == "logit_diff" and not baseline["flips"]:
        return "the top rating does not change"
    if abs(baseline[f"clean_{metric}"] - baseline[f"corrupt_{metric}"]) < min_gap:
        return f"the gap is under {min_gap:g}"
    return None


def dropped_by_both(baseline: Mapping[str, Any], min_gap: float) -> bool:
    """Whether neither metric keeps the pair, so that patching it would be wasted."""
    return all(why_dropped(baseline, metric, min_gap) for metric in METRICS)


def effect(clean: pd.Series, corrupt: pd.Series, patched: pd.Series) -> pd.Series:
    gap = clean - corrupt
    return (patched - corrupt) / gap.where(gap.abs() > 1e-6)


def effect_columns(rows: pd.DataFrame, metric: str) -> dict[str, pd.Series]:
    """`clean`, `corrupt`, `patched` and `effect`, from a sweep's rows, which hold both metrics."""
    values = {run: rows[f"{run}_{metric}"] for run in ("clean", "corrupt", "patched")}
    return values | {"effect": effect(**values)}
