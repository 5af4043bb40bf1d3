"""Pairs on a judge's graph. Only those whose two prompts are of equal length have edges."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import pandas as pd
import torch

from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import SPANS
from judgelab.corpus.pairs import AnyPair
from judgelab.engine.batches import Budget
from judgelab.errors import JudgelabError
from judgelab.judges.devices import free_memory
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, Metric, finite, why_dropped
from judgelab.judges.token_pair import TokenPair, reader_for, readout_of, tokenize
from judgelab.methods.score import score
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import Method, SomePairs, as_list, labelled, sweep

UNEQUAL = "the two prompts differ in length"
CPU_TOKENS = 512
"""The tokens of a batch on a CPU, over all its rows."""
CPU_BYTES = 2**31
"""Its memory. On a GPU it takes half of what is free."""
Result = TypeVar("Result")
Rows = Callable[[Runner, list[TokenPair], Run, list[Contrast], int], list[list]]
"""The rows of each pair of a batch, from its run and the bytes that it may use."""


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

    def run(
        self, pairs: Sequence[TokenPair], side: int = 0, points: Sequence[float] = (0, 1)
    ) -> Run:
        """The point 0 is the prompt of that side, and 1 the other."""
        sides = [(pair.sides[side], pair.sides[1 - side], _span_numbers(pair)) for pair in pairs]
        return self.graph.run(sides, points)

    @torch.no_grad()
    def contrasts(self, pairs: Sequence[TokenPair], run: Run) -> list[Contrast]:
        logits = self.graph.network.logits(run.top[:2], None).cpu().unbind(1)
        return [Contrast(pair.readout, *own) for pair, own in zip(pairs, logits, strict=True)]

    def in_batches(
        self,
        pairs: Sequence[TokenPair],
        rows: int,
        work: Callable[[list[TokenPair], int, int], Sequence[Result]],
    ) -> Iterator[Result]:
        """Each pair's result. `work` takes a batch, the rows to run at once, and the bytes to use.

        That is all `rows`, unless one pair alone is too large.
        """
        model = self.judge.model
        judge = self.judge
        on_cpu = model.device.type != "cuda"
        budget = Budget(model, CPU_BYTES if on_cpu else free_memory(model.device) // 2)
        inner = getattr(model.config.get_text_config(), "intermediate_size", 4 * judge.width)

        def most(batch: Sequence[TokenPair]) -> int:
            """The rows of that batch that fit."""
            tail = max(len(pair.corrupt) - pair.first for pair in batch)
            length = max(len(pair.corrupt) for pair in batch)
            token = 16 * judge.width + 4 * inner + judge.heads * (judge.width + 3 * length)
            size = judge.layers * (tail * token + 4 * length * judge.width) * model.dtype.itemsize
            fitting = budget.size // (size * len(batch))
            return min(fitting, CPU_TOKENS // (tail * len(batch))) if on_cpu else fitting

        def first_batch(left: Sequence[TokenPair]) -> Sequence[Result]:
            count = max(n for n in range(1, len(left) + 1) if n == 1 or most(left[:n]) >= rows)
            count = -(-len(left) // -(-len(left) // count))  # so that no batch is left a stub
            return work(list(left[:count]), max(2, min(rows, most(left[:count]))), budget.size)

        while pairs:
            done = budget.halving(partial(first_batch, pairs))
            yield from done
            pairs = pairs[len(done) :]

    @cached_property
    def fingerprint(self) -> str:
        return self.judge.fingerprint()

    def passing(self, metric: Metric, min_gap: float, progress: bool = True) -> pd.DataFrame:
        """The labels of the pairs that pass the filters, which `min_gap=0` gives with no run."""
        if min_gap or not self.pairs:
            table = score(self.judge, self.pairs, metric=metric, min_gap=min_gap, progress=progress)
        else:
            table = labelled([pd.DataFrame(index=[0])] * len(self.pairs), self.pairs)
            name = readout_of(self.judge, self.pairs[0], metric).metric
            table.attrs = {
                "judge": self.judge.name,
                "layers": self.judge.layers,
                "metric": name,
                "dropped": {},
            }
        return self.counted(table)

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
        rows: Rows,
        metric: Metric,
        min_gap: float,
        progress: bool,
    ) -> pd.DataFrame:
        """A pair that fails the filters keeps none of its `rows`."""

        @torch.no_grad()
        def batch(runner: Runner, pairs: list[TokenPair], _: int, size: int) -> list[pd.DataFrame]:
            run = self.run(pairs)
            tables = []
            contrasts = self.contrasts(pairs, run)
            for contrast, own in zip(
                contrasts, rows(runner, pairs, run, contrasts, size), strict=True
            ):
                if why_dropped(baseline := contrast.baseline(), contrast.readout.metric, min_gap):
                    tables.append(pd.DataFrame([baseline]))
                else:
                    found = finite(np.array(own, float), "logits").T
                    tables.append(pd.DataFrame(dict(zip(columns, found, strict=True)) | baseline))
            return tables

        def compute(runner: Runner, pairs: list[TokenPair]) -> Iterator[pd.DataFrame]:
            return self.in_batches(pairs, 2, partial(batch, runner))

        settings = settings | {"min_gap": float(min_gap)} | metric_setting(metric)
        method = Method(name, settings, columns, together=compute)
        return self.counted(sweep(method, self.judge, self.pairs, metric, min_gap, None, progress))


def metric_setting(metric: Metric) -> dict[str, str]:
    """For a key. The expected rating adds nothing to it."""
    return {"metric": metric} if isinstance(metric, str) and metric != "expected" else {}
