"""Score every edge of the judge, and check scores against exact patches.

Signs are turned so that a negative score always narrows the pair's gap. `attribution.py` has the
formulas.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Literal
from uuid import uuid4

import numpy as np
import pandas as pd
import torch

from judgelab.circuits.attribution import attribute
from judgelab.circuits.follower import Follower, metric_setting, spans
from judgelab.circuits.forward import Run
from judgelab.circuits.graph import ALL, SPANS, Edge, Numbering, is_edge
from judgelab.circuits.patching import edge_patch
from judgelab.corpus.pairs import AnyPair, PromptPair, digest
from judgelab.engine.gradients import gradient_version
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import nodes
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, Metric, finite
from judgelab.judges.token_pair import TokenPair, tokenize
from judgelab.methods.score import score
from judgelab.sweep.driver import Runner, Sweep, Task
from judgelab.sweep.pairs import LABELS, SIDES, SomePairs
from judgelab.sweep.shipped import UNSHIPPED, derived_table
from judgelab.sweep.store import COMPUTED, Store, rounded

TOP = {True: 2000, False: 50_000}
"""The edges that a table keeps by default, with positions and without."""
TOKENS = 256
"""The points of a path run together, up to so many tokens in all."""


@dataclass(frozen=True)
class Scorer:
    follower: Follower
    metric: Metric
    steps: int
    positions: bool
    sides: str

    @property
    def settings(self) -> dict:
        """For a key. The defaults add nothing to it."""
        usual = (self.steps, self.positions, self.sides) == (1, True, "both")
        return metric_setting(self.metric) | (
            {} if usual else {"path": (self.steps, self.positions, self.sides)}
        )

    def path(self) -> tuple[np.ndarray, np.ndarray]:
        """Points from the clean prompt (0) to the corrupt one, and each gradient's weight."""
        points = np.linspace(0, 1, self.steps + 1)
        weights = np.full(len(points), 1 / self.steps)
        weights[[0, -1]] *= (0.5, 0.5) if self.sides == "both" else (1, 0)
        return points, weights

    def scores(self, pair: AnyPair) -> np.ndarray:
        """Of every edge, by its number."""
        follower, (points, weights) = self.follower, self.path()
        tokens = tokenize(follower.judge, pair, self.metric)
        with torch.set_grad_enabled(self.steps == 1):
            ends = follower.run(tokens)
        contrast, total = follower.contrast(tokens, ends), torch.zeros(())
        rows = max(2, TOKENS // ends.layers[0].stream.shape[1])
        with torch.enable_grad():
            for first in range(0, np.count_nonzero(weights), rows):
                some = slice(first, first + rows)
                run = ends if self.steps == 1 else follower.run(tokens, 0, points[some].tolist())
                total = total + attribute(
                    follower.graph, ends, run, weights[some].tolist(), contrast, self.positions
                )
        clean, corrupt = contrast.measure(contrast.sides).tolist()
        scores = finite(total.numpy(), "gradients").astype("<f4")
        return scores if clean >= corrupt else -scores

    def __call__(self, runner: Runner, pairs: list[AnyPair]) -> Iterator[pd.DataFrame]:
        for pair in pairs:
            yield pd.DataFrame({"scores": [self.scores(pair).tobytes()]})

    def summed(
        self, pairs: list[AnyPair], top: int, name: str, progress: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every edge's mean score, the numbers of the `top` edges, and each pair's scores of those.

        All pairs' scores wait in the store, under `name`, until their mean shows which to keep.
        """
        judge = self.follower.judge
        keys = [tokenize(judge, pair).key for pair in pairs]
        groups, counts = dict[str, list[Task]](), Counter[str]()
        for key, pair in zip(keys, pairs, strict=True):
            counts[key] += 1
            if counts[key] == 1:
                groups.setdefault(pair.document_id, []).append(Task(key, key, pair))
        tasks = list(groups.values())
        total = np.zeros(Numbering(judge.layers, judge.heads, self.positions).size)
        kept: dict[str, np.ndarray] = {}

        def add(key: str, rows: pd.DataFrame) -> None:
            total[:] += counts[key] * np.frombuffer(rows.scores.item(), "<f4")

        def keep(key: str, rows: pd.DataFrame) -> None:
            kept[key] = np.frombuffer(rows.scores.item(), "<f4")[best]

        sweep = Sweep(name, Runner(judge, "replay"), judge.fingerprint(), self, progress)
        sweep.run(tasks, add)
        count = top if top >= len(total) else min(top, np.count_nonzero(total))
        best = np.sort(np.argsort(-np.abs(total), kind="stable")[:count])
        sweep.run(tasks, keep)
        return total / len(pairs), best, rounded(np.stack([kept[key] for key in keys]))

    def strongest(self, pairs: list[AnyPair], top: int, name: str, progress: bool) -> pd.DataFrame:
        _, best, scores = self.summed(pairs, top, name, progress)
        index = pd.MultiIndex.from_product([range(len(pairs)), best], names=["pair", "number"])
        return pd.DataFrame({"score": scores.ravel()}, index).reset_index()

    def table(self, pairs: list[AnyPair], top: int, progress: bool) -> tuple[pd.DataFrame, str]:
        """Each `pair`'s place, an edge's `number` and its `score`, and where they came from."""
        judge = self.follower.judge
        prompts = [(judge.encode(pair), spans(judge, pair)) for pair in pairs]
        settings = {"version": gradient_version(judge), "top": top} | self.settings
        if top >= Numbering(judge.layers, judge.heads, self.positions).size:
            settings["zeros"] = True  # an edge that scores 0 can still carry a part of the softmax
        if answers := [
            (pair.answers, pair.foils) for pair in pairs if isinstance(pair, PromptPair)
        ]:
            settings["answers"] = answers
        decisive = settings, judge.ratings, judge.rating_ids, prompts
        # No key can tell one function from another, so theirs serve this call alone.
        work = uuid4().hex if callable(self.metric) else digest(judge.fingerprint(), decisive)
        name = f"{UNSHIPPED}-edges-{work}"

        def again(table: pd.DataFrame) -> tuple[np.ndarray, pd.Series]:
            first = table[table.pair == 0]
            return self.scores(pairs[0])[first.number], first.score

        compute = partial(self.strongest, pairs, top, name, progress)
        found = (
            (compute(), COMPUTED)
            if callable(self.metric)
            else derived_table("edges", judge, decisive, compute, again)
        )
        Store.default().remove(name)
        return found


def edge_scores(
    judge: Judge,
    pairs: SomePairs,
    *,
    top: int | Literal["auto"] | None = "auto",
    steps: int = 1,
    positions: bool = True,
    sides: str = "both",
    metric: Metric = None,
    min_gap: float = 0.05,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and edge, with its `score`: the estimated effect of patching that edge.

    An edge is a `sender`, a `receiver`, a `source` and a `target` span, and a `kind`; with
    `positions=False` both spans are "all". Every edge is scored, and the table keeps the `top` by
    absolute mean score: 2,000, or 50,000 without positions, or all for None.

    `steps=1` takes one gradient on each prompt and averages the two, and more integrates between
    them. With `sides="clean"` the corrupt prompt's gradient is left out, as in EAP and EAP-IG.
    """
    numbering = Numbering(judge.layers, judge.heads, positions)
    top = TOP[bool(positions)] if top == "auto" else numbering.size if top is None else top
    if not isinstance(top, Integral) or top < 1:
        raise JudgelabError(f"top is the number of edges to keep: use 1 or more, not {top!r}.")
    if not isinstance(steps, Integral) or steps < 1 or sides not in ("both", "clean"):
        raise JudgelabError(
            f"Use steps from 1 and sides='both' or 'clean', not {steps!r}, {sides!r}."
        )
    follower = Follower(judge, pairs)
    passed = follower.counted(
        score(judge, follower.pairs, metric=metric, min_gap=min_gap, progress=progress)
    )
    passing = set(passed.pair_id)
    table = pd.DataFrame(columns=["pair", "number", "score"], dtype=int)
    if kept := [pair for pair in follower.pairs if pair.id in passing]:
        scorer = Scorer(follower, metric, int(steps), bool(positions), sides)
        table, source = scorer.table(kept, int(top), progress)
        passed.attrs["sources"] = {source: len(kept)}
    numbers = table.number.unique()
    edges = pd.DataFrame(map(numbering.edge, numbers), numbers, Edge._fields, str)
    table = table[table.number.isin([n for n in numbers if numbering.edge(n).forward])]
    parts = passed[LABELS].iloc[table.pair], edges.loc[table.number], table.score.astype(float)
    table = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    table.attrs = passed.attrs | {"heads": judge.heads}
    if top < numbering.size:
        table.attrs["top"] = top
    return table


def patch_edges(
    judge: Judge,
    pairs: SomePairs,
    edges: pd.DataFrame,
    *,
    distance: float = 1.0,
    metric: Metric = None,
    min_gap: float = 0.05,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side` and edge, with its `score` and the `exact` effect of patching it.

    `edges` has the five columns of `edge_scores` that name one. With a `distance` below 1, the
    patched values come from a prompt whose embedding lies only that far toward the other side's.
    """
    known = set(nodes(judge.layers, judge.heads))
    named = edges.reindex(columns=Edge._fields).drop_duplicates().reset_index(drop=True)
    chosen = [Edge(*row) for row in named.to_numpy().tolist()]
    positions = not (named.target == ALL).all()
    targets = SPANS[1:] if positions else [ALL]
    if wrong := [e for e in chosen if not (e.kind and is_edge(e, known) and e.target in targets)]:
        raise JudgelabError(
            f"{judge.name} scores no {wrong[0]}. Take rows of one edge_scores table."
        )
    if not 0 < distance <= 1:
        raise JudgelabError(f"Use a distance above 0 and up to 1, not {distance}.")
    follower = Follower(judge, pairs if chosen else [])
    numbers = list(map(Numbering(judge.layers, judge.heads, positions).number, chosen))

    def rows(runner: Runner, pair: TokenPair, _: Run, contrast: Contrast) -> list:
        found, graph = [], follower.graph
        for side, ids in enumerate(pair.sides):
            with torch.enable_grad():
                run = follower.run(pair, side, (0, distance))
                scores = attribute(graph, run, run, (1, 0), contrast, positions)[numbers]
            before = contrast.sides[side]
            shifts = runner.engine.shifts(
                ids, [edge_patch(graph, run, e) for e in chosen], pair.readout
            )
            exact = contrast.measure(before + shifts) - contrast.measure(before)
            found += [(side, n, float(scores[n]), float(exact[n])) for n in range(len(chosen))]
        return found

    settings = {"version": gradient_version(judge), "edges": chosen, "distance": float(distance)}
    columns = ["side", "edge", "score", "exact"]
    table = follower.sweep("patch-edges", settings, columns, rows, metric, min_gap, progress)
    sign = np.where((table.clean >= table.corrupt) == (table.side == 0), 1, -1)
    return table[LABELS].assign(
        side=table.side.map(SIDES),
        **{name: table.edge.map(column) for name, column in named.items()},
        score=sign * table.score,
        exact=sign * table.exact,
    )
