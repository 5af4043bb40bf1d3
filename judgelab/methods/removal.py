"""Score pairs with a group of attention heads removed from both runs."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import pandas as pd
from torch import Tensor

from judgelab.corpus.pairs import Pair
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.methods.ablation import Ablation, Head, checked_heads
from judgelab.methods.metrics import Contrast
from judgelab.methods.sweep import LABELS, Method, Runner, as_pairs, sweep

_COLUMNS = ["group", "clean_without", "corrupt_without"]


@dataclass
class _Remover:
    ablation: Ablation
    groups: list[list[Head]]
    clean: tuple[list[int], Tensor, Tensor] | None = field(default=None, init=False)
    """The last clean prompt and its results, which its other pairs share."""

    def __call__(self, runner: Runner, pair: Pair) -> pd.DataFrame:
        clean, corrupt = runner.judge.encode(pair)
        if self.clean is None or self.clean[0] != clean:
            self.clean = clean, *self._run(runner, clean)
        _, before, clean_shifts = self.clean
        after, corrupt_shifts = self._run(runner, corrupt)
        contrast = Contrast(runner.judge, before, after)
        sides = contrast.clean + clean_shifts, contrast.corrupt + corrupt_shifts
        ratings = [contrast.measure("expected", logits).numpy() for logits in sides]
        table = pd.DataFrame(dict(zip(_COLUMNS, [range(len(self.groups)), *ratings], strict=True)))
        return table.assign(**contrast.baseline())

    def _run(self, runner: Runner, ids: list[int]) -> tuple[Tensor, Tensor]:
        variants = [self.ablation.variant(runner, ids, heads) for heads in self.groups]
        logits = self.ablation.read(runner, ids).logits
        return logits, runner.engine.shifts(ids, variants)


def score_without(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    groups: Mapping[Hashable, Iterable[Head]],
    at: str = "last",
    *,
    ablation: str = "zero",
    reference: Iterable[Pair] | Pair | None = None,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and named `group` of (layer, head), with both expected ratings.

    `clean` and `corrupt` are those without the group, and `intact_clean` and `intact_corrupt`
    those with it. The other arguments are `knockout`'s.
    """
    if not isinstance(groups, Mapping) or not groups:
        raise JudgelabError("Give groups as a dict, such as {'mine': [(0, 1), (2, 3)]}.")
    pairs, lists = as_pairs(pairs), [checked_heads(judge, heads) for heads in groups.values()]
    removal = Ablation(judge, at, ablation, pairs if reference is None else as_pairs(reference))
    settings = {"version": 1, "groups": lists, **removal.settings}
    method = Method("score-without", settings, _COLUMNS, _Remover(removal, lists))
    rows = sweep(method, judge, pairs, "expected", min_gap, engine, progress)
    return rows[LABELS].assign(
        group=rows.group.map(dict(enumerate(groups))),
        clean=rows.clean_without,
        corrupt=rows.corrupt_without,
        intact_clean=rows.clean_expected,
        intact_corrupt=rows.corrupt_expected,
    )
