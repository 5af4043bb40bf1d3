"""Score every edge of the judge, check scores against exact patches, and run circuits.

A pair is used in both polarities: the clean prompt with the corrupt one's values patched in, and
the other way round. Signs are turned so that a negative score always narrows the pair's gap.
`engine/attribution.py` has the formulas. The measure is the expected rating.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from judgelab.circuits.attribution import attribute
from judgelab.circuits.circuit import Circuit
from judgelab.circuits.forward import Graph, Run
from judgelab.circuits.graph import SPANS, Edge, Numbering, is_edge
from judgelab.circuits.patching import edge_patch, run_circuit
from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine.batches import within_memory
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import nodes
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, expected_rating, finite, gradient_version, why_dropped
from judgelab.methods.ablation import Groups
from judgelab.methods.score import score
from judgelab.sweep.driver import (
    LABELS,
    SIDES,
    Method,
    Runner,
    as_pairs,
    progress_bar,
    rounded,
    sweep,
    whole,
)

UNEQUAL = "the two prompts differ in length"


def spans(judge: Judge, pair: Pair) -> list[str]:
    """The span of each token of a pair's prompts, which must be of equal length."""
    clean, corrupt = judge.prompts(pair)
    if len(clean.ids) != len(corrupt.ids):
        raise JudgelabError(f"Pair {pair.id!r} has no spans: {UNEQUAL}. Reword one text.")
    content = clean.tokens_in(0, len(pair.summary)) + corrupt.tokens_in(0, len(pair.corrupted))
    bounds = min(content), max(content) + 1, len(clean.ids) - 1
    return [SPANS[sum(n >= bound for bound in bounds)] for n in range(len(clean.ids) - 1)] + [
        "last"
    ]


@dataclass
class Follower:
    """Runs a judge's pairs on its graph."""

    judge: Judge

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.judge)

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.judge.layers, self.judge.heads)

    def expected(self, logits: Tensor) -> Tensor:
        return expected_rating(logits, self.judge.ratings)

    def run(self, pair: Pair, side: int = 0, distance: float = 1) -> Run:
        """Row 0 is the prompt of that side."""
        prompts, places = self.judge.encode(pair), map(SPANS.index, spans(self.judge, pair))
        return self.graph.run(prompts[side], prompts[1 - side], list(places), distance)

    @torch.enable_grad()
    def scores(self, pair: Pair) -> np.ndarray:
        """Of every edge, by its number."""
        run = self.run(pair)
        clean, corrupt = self.expected(self.graph.logits(run.top)).tolist()
        scores = finite(attribute(self.graph, run, self.expected).numpy(), "gradients")
        return scores if clean >= corrupt else -scores

    def sweep(
        self, method: Method, pairs: Iterable[Pair] | Pair, min_gap: float, progress: bool
    ) -> pd.DataFrame:
        """A sweep over the pairs of equal length. It counts the others as dropped."""
        pairs = as_pairs(pairs)
        equal = self.equal(pairs)
        return _counted(
            sweep(method, self.judge, equal, "expected", min_gap, None, progress), pairs
        )

    def equal(self, pairs: Pairs) -> Pairs:
        if pairs:
            _ = self.graph  # refuses a judge that has none, before any work is done
        return pairs.where(lambda pair: len(set(map(len, self.judge.encode(pair)))) == 1)


def _counted(table: pd.DataFrame, pairs: Pairs) -> pd.DataFrame:
    unequal = Counter({UNEQUAL: len(pairs) - table.attrs["pairs"]})
    table.attrs |= {"pairs": len(pairs), "dropped": dict(unequal + Counter(table.attrs["dropped"]))}
    return table


@within_memory("edge scores")
def edge_scores(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    *,
    top: int = 2000,
    min_gap: float = 0.05,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair and edge, with its `score`: the estimated effect of patching that edge.

    Every edge is scored, and the table keeps the `top` ones by the size of their mean over these
    pairs. An edge is a `sender`, a `receiver`, a `source` and a `target` span, and a `kind`.
    """
    if top < 1:
        raise JudgelabError(f"top is the number of edges to keep: use 1 or more, not {top}.")
    follower, pairs = Follower(judge), as_pairs(pairs)
    passed = _counted(
        score(judge, follower.equal(pairs), min_gap=min_gap, progress=progress), pairs
    )
    passing = set(passed.pair_id)
    kept = pairs.where(lambda pair: pair.id in passing)

    def compute() -> pd.DataFrame:
        """All pairs' scores wait on disk until the mean shows which edges to keep."""
        total = np.zeros(follower.numbering.size)
        with tempfile.TemporaryFile() as file:
            for pair in progress_bar("edges", len(kept), progress, kept):
                scores = follower.scores(pair).astype(np.float32)
                file.write(scores.tobytes())
                total += scores
            best = np.sort(
                np.argsort(-np.abs(total), kind="stable")[: min(top, np.count_nonzero(total))]
            )
            file.seek(0)
            rows = [np.frombuffer(file.read(scores.nbytes), np.float32)[best] for _ in kept]
        index = pd.MultiIndex.from_product([range(len(kept)), best], names=["pair", "number"])
        return pd.DataFrame({"score": rounded(np.concatenate(rows))}, index).reset_index()

    def again(table: pd.DataFrame) -> tuple[np.ndarray, pd.Series]:
        first = table[table.pair == 0]
        return follower.scores(kept[0])[first.number], first.score

    table = pd.DataFrame(columns=["pair", "number", "score"], dtype=int)
    if kept:
        prompts = [(judge.encode(pair), spans(judge, pair)) for pair in kept]
        decisive = (
            {"version": gradient_version(judge), "top": top},
            judge.ratings,
            judge.rating_ids,
            prompts,
        )
        table, source = whole("edges", judge, decisive, compute, again)
        passed.attrs["sources"] = {source: len(kept)}
    numbers = table.number.unique()
    edges = pd.DataFrame(map(follower.numbering.edge, numbers), numbers, Edge._fields, str)
    parts = passed[LABELS].iloc[table.pair], edges.loc[table.number], table.score.astype(float)
    table = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    table.attrs = passed.attrs | {"heads": judge.heads}
    return table


def _with_baseline(
    follower: Follower,
    min_gap: float,
    columns: list[str],
    rows: Callable[[Runner, Pair, Run], list],
) -> Callable[[Runner, Pair], pd.DataFrame]:
    """A method's `compute`, from its rows for a pair that passes the filters."""

    @torch.no_grad()
    def compute(runner: Runner, pair: Pair) -> pd.DataFrame:
        run = follower.run(pair)
        logits = follower.graph.answers.logits(lambda s, _: runner.engine.decode(s), run.top, True)
        baseline = Contrast(follower.judge, *logits).baseline()
        dropped = why_dropped(baseline, "expected", min_gap)
        found = (
            np.full((1, len(columns)), np.nan)
            if dropped
            else finite(np.array(rows(runner, pair, run), float), "logits")
        )
        return pd.DataFrame(found, columns=columns, dtype=float).assign(**baseline)

    return compute


def patch_edges(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    edges: pd.DataFrame,
    *,
    distance: float = 1.0,
    min_gap: float = 0.05,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side` and edge, with its `score` and the `exact` effect of patching it.

    `edges` has the five columns of `edge_scores` that name one. With a `distance` below 1, the
    patched values come from a prompt whose embedding lies only that far toward the other side's.
    """
    follower, known = Follower(judge), set(nodes(judge.layers, judge.heads))
    named = edges.reindex(columns=Edge._fields).drop_duplicates().reset_index(drop=True)
    chosen = [Edge(*row) for row in named.to_numpy().tolist()]
    if wrong := [e for e in chosen if not (e.kind and is_edge(e, known) and e.target != SPANS[0])]:
        raise JudgelabError(f"{judge.name} scores no {wrong[0]}. Take rows of edge_scores.")
    if not 0 < distance <= 1:
        raise JudgelabError(f"Use a distance above 0 and up to 1, not {distance}.")
    numbers = [follower.numbering.number(edge) for edge in chosen]

    def rows(runner: Runner, pair: Pair, _: Run) -> list:
        found = []
        for side, ids in enumerate(judge.encode(pair)):
            with torch.enable_grad():
                run = follower.run(pair, side, distance)
                scores = attribute(follower.graph, run, follower.expected, both=False)[numbers]
            before = follower.graph.logits(run.top[0])
            variants = [edge_patch(follower.graph, run, edge) for edge in chosen]
            after = before + runner.engine.shifts(ids, variants)
            exact = follower.expected(after) - follower.expected(before)
            found += [(side, n, float(scores[n]), float(exact[n])) for n in range(len(chosen))]
        return found

    columns = ["side", "edge", "score", "exact"]
    settings = {
        "version": gradient_version(judge),
        "edges": chosen,
        "distance": float(distance),
        "min_gap": float(min_gap),
    }
    method = Method(
        "patch-edges", settings, columns, _with_baseline(follower, min_gap, columns, rows)
    )
    table = follower.sweep(method, pairs if chosen else [], min_gap, progress)
    sign = np.where((table.clean_expected >= table.corrupt_expected) == (table.side == 0), 1, -1)
    return table[LABELS].assign(
        side=table.side.map(SIDES),
        **{name: table.edge.map(column) for name, column in named.items()},
        score=sign * table.score,
        exact=sign * table.exact,
    )


def faithfulness(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    circuits: Circuit | Mapping[Hashable, Circuit],
    *,
    controls: Iterable[Circuit] = (),
    each: int | None = None,
    min_gap: float = 0.05,
    progress: bool = True,
) -> pd.DataFrame:
    """Run circuits, with all other edges carrying the other side's values.

    One row per pair, `circuit` and `side`, with the expected rating of the whole `model`, of the
    `ablated` one (the other side's) and of the circuit alone (`patched`). `agrees` says whether
    the circuit's top rating is the model's. Each pair also meets `each` of the `controls`, or all
    of them, under the name "random".
    """
    named: Mapping = {"circuit": circuits} if isinstance(circuits, Circuit) else circuits
    follower, groups = Follower(judge), Groups(named, list(controls), each)
    for circuit in groups.members:
        circuit.check(judge.layers, judge.heads)

    def rows(_: Runner, pair: Pair, run: Run) -> list:
        tops, found = follower.graph.logits(run.top).argmax(-1), []
        for n in groups.met_by(pair.summary, pair.corrupted):
            logits = run_circuit(follower.graph, run, groups.members[n].edges)
            sides = zip(follower.expected(logits), logits.argmax(-1) == tops, strict=True)
            found += [(n, side, float(x), bool(same)) for side, (x, same) in enumerate(sides)]
        return found

    columns = ["group", "side", "patched", "agrees"]
    edges = digest([sorted(circuit.edges) for circuit in groups.members])
    settings = {"version": 1, "edges": edges, "min_gap": float(min_gap), **groups.settings}
    method = Method("circuit", settings, columns, _with_baseline(follower, min_gap, columns, rows))
    table = follower.sweep(method, pairs, min_gap, progress)
    clean, corrupt, first = table.clean_expected, table.corrupt_expected, table.side == 0
    return table[LABELS].assign(
        circuit=table.group.map(groups.names),
        side=table.side.map(SIDES),
        model=clean.where(first, corrupt),
        ablated=corrupt.where(first, clean),
        patched=table.patched,
        agrees=table.agrees.astype(bool),
    )
