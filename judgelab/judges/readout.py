"""A readout turns the last position's logits z into one number X, the metric.

For a judge's ratings, with p the softmax of z over the rating tokens alone:

    expected    X = sum of r * p(r)
    logit_diff  X = z[top rating of the clean run] - z[top rating of the corrupt run]

For a reward model, X is its score.

For a right answer and a foil, each one token or several, with p the softmax of all of z:

    logit_diff  X = mean of z[answers] - mean of z[foils]
    prob_diff   X = sum of p[answers] - sum of p[foils]

    effect = (patched - corrupt) / (clean - corrupt)

An effect of 1 restores the clean value, and 0 changes nothing. Effects are not clipped. Where
clean and corrupt are within 1e-6 of each other, which only `min_gap=0` lets through, it is NaN.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from judgelab.errors import JudgelabError
from judgelab.judges.devices import to_device

Values = TypeVar("Values", Tensor, np.ndarray)
Metric = str | Callable[[Tensor], Tensor] | None
"""A name, a function from one run's logits over the vocabulary to a number, or the default."""
CUSTOM = "custom"


class Readout:
    """This one keeps every logit. The others keep what their metrics need, which is far less."""

    metric = ""
    """The metric that was asked for."""
    answers: list[int]
    """The tokens that count as an answer, right or wrong."""

    @property
    def tokens(self) -> list[int] | None:
        """Those whose logits it needs, or None for all."""
        return None

    @property
    def metrics(self) -> tuple[str, ...]:
        """All that one run gives, and that the store therefore keeps."""
        return (self.metric,)

    def reduce(self, logits: Tensor) -> Tensor:
        """From the logits of `tokens` to the values [..., few] that an engine gives back."""
        return logits

    def values(self, logits: Tensor) -> Tensor:
        """The same, from all the logits, in float64 on the CPU."""
        if self.tokens is not None:
            logits = logits[..., to_device(self.tokens, logits.device)]
        return self.reduce(logits).cpu().double()

    def measure(self, values: Tensor, metric: str, sides: Tensor) -> Tensor:
        """X, given the values of the pair's two untouched runs too."""
        return values[..., 0]

    def choice(self, values: Tensor) -> Tensor:
        """What the run answers."""
        return values[..., 0] > 0

    def is_answer(self, likeliest: Tensor) -> Tensor:
        """Whether a run with this likeliest token counts."""
        return torch.ones_like(likeliest, dtype=torch.bool)


EVERY_LOGIT = Readout()


@dataclass
class Ratings(Readout):
    answers: list[int]
    ratings: list[float]
    metric: str = "expected"

    def __post_init__(self) -> None:
        if self.metric not in self.metrics:
            raise JudgelabError(
                f"Unknown metric {self.metric!r} for ratings. Use 'expected', 'logit_diff' or "
                "a function of the logits."
            )

    @property
    def tokens(self) -> list[int]:
        return self.answers

    @property
    def metrics(self) -> tuple[str, ...]:
        return "expected", "logit_diff"

    def measure(self, values: Tensor, metric: str, sides: Tensor) -> Tensor:
        if metric == "expected":
            return expected_rating(values, self.ratings)
        return values[..., sides[0].argmax()] - values[..., sides[1].argmax()]

    def choice(self, values: Tensor) -> Tensor:
        return values.argmax(-1)

    def is_answer(self, likeliest: Tensor) -> Tensor:
        return torch.isin(likeliest, likeliest.new_tensor(self.answers))


@dataclass
class Reward(Readout):
    """A reward model's one logit is its score."""

    answers: list[int]
    metric: str = "expected"

    @property
    def tokens(self) -> list[int]:
        return self.answers


@dataclass
class Difference(Readout):
    """The first `right` of the `answers` are right for the clean prompt. The others are foils."""

    answers: list[int]
    right: int
    metric: str = "logit_diff"

    def __post_init__(self) -> None:
        if self.metric not in ("logit_diff", "prob_diff"):
            raise JudgelabError(
                f"Unknown metric {self.metric!r} for a PromptPair. Use 'logit_diff', 'prob_diff' "
                "or a function of the logits."
            )

    @property
    def tokens(self) -> list[int] | None:
        return self.answers if self.metric == "logit_diff" else None

    def reduce(self, logits: Tensor) -> Tensor:
        if self.metric == "logit_diff":
            return (logits[..., : self.right].mean(-1) - logits[..., self.right :].mean(-1))[
                ..., None
            ]
        prob = logits.softmax(-1)[..., to_device(self.answers, logits.device)]
        return (prob[..., : self.right].sum(-1) - prob[..., self.right :].sum(-1))[..., None]


@dataclass
class Custom(Readout):
    answers: list[int]
    function: Callable[[Tensor], Tensor]
    metric: str = CUSTOM

    def reduce(self, logits: Tensor) -> Tensor:
        runs = logits.reshape(-1, logits.shape[-1]).cpu().float()
        given = [self.function(run.clone()) for run in runs]
        if (
            not isinstance(given[0], Tensor | np.ndarray | Real)
            or torch.as_tensor(given[0]).numel() != 1
        ):
            raise JudgelabError(
                "A metric gives one number for a vector of logits, and yours gave "
                f"{getattr(given[0], 'shape', given[0])!r}."
            )
        numbers = [torch.as_tensor(number).reshape(()) for number in given]
        if logits.requires_grad and not numbers[0].requires_grad:
            raise JudgelabError(
                "This method needs the metric's gradient. Compute it with torch, and return a "
                "tensor: no float(), .item() or argmax."
            )
        return torch.stack(numbers).to(logits).reshape(*logits.shape[:-1], 1)


def joint_readout(
    readouts: Sequence[Readout],
) -> tuple[list[int] | None, Callable[[Tensor], Sequence[Tensor]]]:
    """All the tokens that some pairs need, and what gives each its own of [..., pairs, logits]."""
    needed = [readout.tokens or [] for readout in readouts]
    places = {token: n for n, token in enumerate(dict.fromkeys(chain(*needed)))}

    def apart(logits: Tensor) -> Sequence[Tensor]:
        each = zip(logits.unbind(-2), needed, strict=True)
        return [own[..., [places[t] for t in tokens]] if tokens else own for own, tokens in each]

    return list(places) or None, apart


def finite(values: Values, what: str) -> Values:
    if not np.isfinite(np.asarray(values)).all():
        raise JudgelabError(f"The judge's {what} overflow. Use the dtype 'bfloat16' or 'float32'.")
    return values


def expected_rating(logits: Tensor, ratings: list[float]) -> Tensor:
    return logits.softmax(-1) @ logits.new_tensor(ratings)


class Contrast:
    """The clean and the corrupt run of one pair, from their logits over the vocabulary."""

    def __init__(self, readout: Readout, clean: Tensor, corrupt: Tensor) -> None:
        logits = torch.stack([clean, corrupt]).detach()
        answers = logits[:, to_device(readout.answers, logits.device)]
        parts = (
            answers,
            logits.logsumexp(-1, keepdim=True),
            logits.argmax(-1, keepdim=True).to(logits),
        )
        answers, totals, likeliest = torch.cat(parts, 1).cpu().double().tensor_split([-2, -1], 1)
        self.mass = (finite(answers, "logits") - totals).exp().sum(-1).clamp(max=1).tolist()
        self.readout = readout
        self.rated = bool(readout.is_answer(likeliest).all())
        self.sides = readout.values(logits)
        if not self.sides.isfinite().all():
            raise JudgelabError(
                f"The metric gave {self.sides.flatten().tolist()}. It must be finite."
            )

    def measure(self, values: Tensor, metric: str | None = None) -> Tensor:
        """X for a readout's values [..., few]."""
        return self.readout.measure(values, metric or self.readout.metric, self.sides)

    def of_logits(self, logits: Tensor) -> Tensor:
        """X for the logits of the readout's tokens, for a gradient."""
        return self.measure(self.readout.reduce(logits))

    def patched(self, shifts: Tensor) -> dict[str, np.ndarray]:
        """Each metric of the corrupt run, with each of the `shifts` of its values."""
        values = self.sides[1] + finite(shifts, "patched logits")
        return {f"patched_{m}": self.measure(values, m).numpy() for m in self.readout.metrics}

    def baseline(self) -> dict[str, Any]:
        """All that the filters need."""
        columns: dict[str, Any] = {}
        for metric in self.readout.metrics:
            clean, corrupt = self.measure(self.sides, metric).tolist()
            columns |= {f"clean_{metric}": clean, f"corrupt_{metric}": corrupt}
        columns |= {"clean_mass": self.mass[0], "corrupt_mass": self.mass[1], "rated": self.rated}
        if isinstance(self.readout, Ratings):
            columns["flips"] = bool(self.sides[0].argmax() != self.sides[1].argmax())
        return columns

    def is_dropped(self, min_gap: float) -> bool:
        """Whether no metric keeps the pair, so that patching it would be wasted."""
        baseline = self.baseline()
        return all(why_dropped(baseline, metric, min_gap) for metric in self.readout.metrics)


def why_dropped(baseline: Mapping[str, Any], metric: str, min_gap: float) -> str | None:
    """The first of the paper's filters that a pair fails, if any. Two are for ratings alone."""
    if min_gap == 0:
        return None
    if not baseline["rated"]:
        return "the likeliest token is not a rating"
    if metric == "logit_diff" and not baseline.get("flips", True):
        return "the top rating does not change"
    if abs(baseline[f"clean_{metric}"] - baseline[f"corrupt_{metric}"]) < min_gap:
        return f"the gap is under {min_gap:g}"
    return None


def effect(clean: pd.Series, corrupt: pd.Series, patched: pd.Series) -> pd.Series:
    gap = clean - corrupt
    return (patched - corrupt) / gap.where(gap.abs() > 1e-6)


def effect_columns(rows: pd.DataFrame) -> dict[str, pd.Series]:
    """`clean`, `corrupt`, `patched` and `effect`, from a sweep's rows."""
    values = {run: rows[run] for run in ("clean", "corrupt", "patched")}
    return values | {"effect": effect(**values)}
