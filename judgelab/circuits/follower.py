"""Pairs on a judge's graph. Only those whose two prompts are of equal length have edges."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import SPANS
from judgelab.corpus.pairs import AnyPair
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, Metric, finite, why_dropped
from judgelab.judges.token_pair import TokenPair, reader_for, tokenize
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import Method, SomePairs, as_list, sweep

UNEQUAL = "the two prompts differ in length"


def spans(judge: Judge, pair: AnyPair) -> list[str]:
    """The span of each token of a pair's prompts, which must be of equal length."""
    return [SPANS[number] for number in _span_numbers(tokenize(judge, pair))]


def _span_numbers(pair: TokenPair) -> list[int]:
    if len(pair.clean) != len(pair.corrupt):
        raise JudgelabError(f"Pair {pair.id!r} has no spans: {UNEQUAL}. Reword one text.")
    bounds = min(side.start for side in pair.content), max(side.stop for side in pair.content)
    before_last = np.searchsorted(bounds, range(len(pair.clean) - 1), side="right")
    return [*before_last.tolist(), len(SPANS) - 1]


class Follower:
    def __init__(self, judge: Judge, pairs: SomePairs) -> None:
        self.given = as_list(pairs)
        self.judge = reader_for(judge, self.given)
        if self.given:
            _ = self.graph  # refuses a judge that has none, before any work is done
        self.pairs = [p for p in self.given if len(set(map(len, self.judge.encode(p)))) == 1]

    def __reduce__(self) -> tuple:
        return Follower, (self.judge, [])

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.judge)

    def run(self, pair: TokenPair, side: int = 0, points: Sequence[float] = (0, 1)) -> Run:
        """The point 0 is the prompt of that side, and 1 the other."""
        return self.graph.run(pair.sides[side], pair.sides[1 - side], _span_numbers(pair), points)

    @torch.no_grad()
    def contrast(self, pair: TokenPair, run: Run) -> Contrast:
        return Contrast(pair.readout, *self.graph.network.logits(run.top, None))

    def counted(self, table: pd.DataFrame) -> pd.DataFrame:
        """A sweep's table, with the pairs of unequal length among the dropped ones."""
        dropped = Counter({UNEQUAL: len(self.given) - len(self.pairs)}) + Counter(
            table.attrs["dropped"]
        )
        table.attrs |= {"pairs": len(self.given), "dropped": dict(dropped)}
        return table

    def sweep(
        self,
        name: str,
        settings: dict,
        columns: list[str],
        rows: Callable[[Runner, TokenPair, Run, Contrast], list],
        metric: Metric,
        min_gap: float,
        progress: bool,
    ) -> pd.DataFrame:
        """`rows` is called for each pair that passes the filters."""

        @torch.no_grad()
        def compute(runner: Runner, pair: TokenPair) -> pd.DataFrame:
            run = self.run(pair)
            contrast = self.contrast(pair, run)
            if why_dropped(baseline := contrast.baseline(), pair.readout.metric, min_gap):
                return pd.DataFrame([baseline])
            found = finite(np.array(rows(runner, pair, run, contrast), float), "logits")
            return pd.DataFrame(found, columns=columns).assign(**baseline)

        settings = settings | {"min_gap": float(min_gap)} | metric_setting(metric)
        method = Method(name, settings, columns, compute)
        return self.counted(sweep(method, self.judge, self.pairs, metric, min_gap, None, progress))


def metric_setting(metric: Metric) -> dict[str, str]:
    """For a key. The expected rating adds nothing to it."""
    return {"metric": metric} if isinstance(metric, str) and metric != "expected" else {}
