"""Score every edge of the judge, and check scores against exact patches.

Signs are turned so that a negative score always narrows the pair's gap. `attribution.py` has the
formulas.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
from judgelab.circuits.graph import ALL, SPANS, Edge, Numbering, as_edges, is_edge
from judgelab.circuits.patching import edge_patch
from judgelab.corpus.pairs import AnyPair, PromptPair, digest
from judgelab.engine.gradients import gradient_version
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import nodes
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, Metric, finite
from judgelab.judges.token_pair import TokenPair, tokenize
from judgelab.sweep.driver import Runner, Sweep
from judgelab.sweep.pairs import LABELS, SIDES, SomePairs, in_groups
from judgelab.sweep.shipped import UNSHIPPED, derived_table
from judgelab.sweep.store import COMPUTED, Store, from_cells, in_cells, rounded

TOP = {True: 2000, False: 50_000}
"""The edges that a table keeps by default, with positions and without."""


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
        """Both prompts (0 and 1) and the points between them, and each gradient's weight."""
        points = np.array([0, self.steps, *range(1, self.steps)]) / self.steps
        weights = np.full(len(points), 1 / self.steps)
        weights[:2] *= (0.5, 0.5) if self.sides == "both" else (1, 0)
        return points, weights

    def each(self, pairs: Sequence[AnyPair]) -> Iterator[np.ndarray]:
        """Each pair's scores of every edge, by its number."""
        tokenized = [tokenize(self.follower.judge, pair, self.metric) for pair in pairs]
        return self.follower.in_batches(tokenized, self.steps + 1, self._batch)

    def scores(self, pair: AnyPair) -> np.ndarray:
        return next(self.each([pair]))

    @torch.enable_grad()
    def _batch(self, pairs: list[TokenPair], rows: int, _: int) -> list[np.ndarray]:
        follower = self.follower
        points, weights = self.path()
        total = torch.zeros(())
        ends = follower.run(pairs, 0, points[:rows].tolist())
        contrasts = follower.contrasts(pairs, ends)
        for first in range(0, len(points), rows):
            some = slice(first, first + rows)
            run = follower.run(pairs, 0, points[some].tolist()) if first else ends
            how = weights[some].tolist(), contrasts, self.positions, self.steps > 1
            total = total + attribute(follower.graph, ends, run, *how)
        gaps = [contrast.measure(contrast.sides).diff() for contrast in contrasts]
        scores = finite(total.numpy(), "gradients").astype("<f4", copy=False)
        return [-own if gap > 0 else own for own, gap in zip(scores, gaps, strict=True)]

    def __call__(self, runner: Runner, pairs: list[AnyPair]) -> Iterator[pd.DataFrame]:
        return (pd.DataFrame({"scores": in_cells(scores)}) for scores in self.each(pairs))

    def summed(
        self, pairs: list[AnyPair], top: int, name: str, progress: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every edge's mean score, the numbers of the `top` edges, and each pair's scores of those.

        All pairs' scores wait in the store, under `name`, until their mean shows which to keep.
        """
        judge = self.follower.judge
        tokenized = [tokenize(judge, pair) for pair in pairs]
        keys = [pair.key for pair in tokenized]
        counts = Counter(keys)
        places = list({key: n for n, key in enumerate(keys)}.values())
        groups = in_groups([pairs[n] for n in places], [tokenized[n] for n in places])
        tasks = [[replace(task, shard=task.key) for task in group] for group in groups]
        total = np.zeros(Numbering(judge.layers, judge.heads, self.positions).size)
        kept: dict[str, np.ndarray] = {}

        def add(key: str, rows: pd.DataFrame) -> None:
            total[:] += counts[key] * from_cells(rows.scores, "<f4")

        def keep(key: str, rows: pd.DataFrame) -> None:
            kept[key] = from_cells(rows.scores, "<f4")[best]

        sweep = Sweep(name, Runner(judge, "replay"), self.follower.fingerprint, self, progress)
        sweep.run(tasks, add)
        count = len(total) if top >= len(total) else min(top, int(np.count_nonzero(total)))
        least = np.partition(sizes := np.abs(total), -count)[-count] if count else np.inf
        near = np.flatnonzero(sizes >= least)
        best = np.sort(near[np.argsort(-sizes[near], kind="stable")[:count]])
        sweep.run(tasks, keep)
        return total / len(pairs), best, rounded(np.stack([kept[key] for key in keys]))

    def strongest(self, pairs: list[AnyPair], top: int, name: str, progress: bool) -> pd.DataFrame:
        _, best, scores = self.summed(pairs, top, name, progress)
        places = np.repeat(np.arange(len(pairs)), len(best))
        return pd.DataFrame(
            {"pair": places, "number": np.tile(best, len(pairs)), "score": scores.ravel()}
        )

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
        work = uuid4().hex if callable(self.metric) else digest(self.follower.fingerprint, decisive)
        name = f"{UNSHIPPED}-edges-{work}"

        def again(table: pd.DataFrame) -> tuple[np.ndarray, pd.Series]:
            first = table[table.pair == 0]
            return self.scores(pairs[0])[first.number], first.score

        compute = partial(self.strongest, pairs, top, name, progress)
        found = (
            (compute(), COMPUTED)
            if callable(self.metric)
            else derived_table("edges", judge, decisive, compute, again, self.follower.fingerprint)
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
    passed = follower.passing(metric, min_gap, progress)
    passing = set(passed.pair_id)
    table = pd.DataFrame(columns=["pair", "number", "score"], dtype=int)
    if kept := [pair for pair in follower.pairs if pair.id in passing]:
        scorer = Scorer(follower, metric, int(steps), bool(positions), sides)
        table, source = scorer.table(kept, int(top), progress)
        passed.attrs["sources"] = {source: len(kept)}
    numbers, places = np.unique(table.number, return_inverse=True)
    edges = numbering.codes(numbers)
    exists = edges.forward[places]
    table = table[exists]
    places = places[exists]
    parts = passed[LABELS].take(table.pair), edges.table().take(places), table.score.astype(float)
    table = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    table.attrs = passed.attrs | {"heads": judge.heads}
    if top < numbering.size:
        table.attrs["top"] = top
    return table


def patch_edges(
    judge: Judge,
    pairs: SomePairs,
    edges: pd.DataFrame | Iterable[Sequence[str]],
    *,
    distance: float = 1.0,
    metric: Metric = None,
    min_gap: float = 0.05,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side` and edge, with its `score` and the `exact` effect of patching it.

    `edges` has the five columns of `edge_scores` that name one, or is a list such as
    [("a19.0", "m24"), ("m3", "a5.1", "v")], whose edges cover all positions. With a `distance`
    below 1, the patched values come from a prompt whose embedding lies only that far toward the
    other side's.
    """
    known = set(nodes(judge.layers, judge.heads))
    if not isinstance(edges, pd.DataFrame):
        edges = pd.DataFrame([e for given in edges for e in as_edges(given)], columns=Edge._fields)
    named = edges.reindex(columns=Edge._fields).drop_duplicates().reset_index(drop=True)
    chosen = [Edge(*row) for row in named.to_numpy().tolist()]
    positions = not (named.target == ALL).all()
    targets = SPANS[1:] if positions else [ALL]
    if wrong := [e for e in chosen if not (e.kind and is_edge(e, known) and e.target in targets)]:
        raise JudgelabError(
            f"{judge.name} scores no {wrong[0]}. Take rows of one edge_scores table, or name a "
            "sender and a later receiver, as in [('a0.1', 'm2')]."
        )
    if not 0 < distance <= 1:
        raise JudgelabError(f"Use a distance above 0 and up to 1, not {distance}.")
    follower = Follower(judge, pairs if chosen else [])
    numbers = list(map(Numbering(judge.layers, judge.heads, positions).number, chosen))

    def of_pair(runner: Runner, pair: TokenPair, contrast: Contrast) -> list:
        found = []
        graph = follower.graph
        for side, ids in enumerate(pair.sides):
            with torch.enable_grad():
                run = follower.run([pair], side, (0, distance))
                scores = attribute(graph, run, run, (1, 0), [contrast], positions)[0, numbers]
            before = contrast.sides[side]
            shifts = runner.engine.shifts(
                ids, [edge_patch(graph, run, e) for e in chosen], pair.readout
            )
            exact = contrast.measure(before + shifts) - contrast.measure(before)
            found += [(side, n, float(scores[n]), float(exact[n])) for n in range(len(chosen))]
        return found

    def rows(
        runner: Runner, pairs: list[TokenPair], _: Run, contrasts: list[Contrast], __: int
    ) -> list:
        """The edges of one pair fill a batch."""
        return list(map(partial(of_pair, runner), pairs, contrasts))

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
