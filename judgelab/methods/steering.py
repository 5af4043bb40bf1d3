"""Add a direction to the last position's stream: h + strength * v, after one block."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine import choose_engine
from judgelab.engine.budget import within_memory
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention, Site
from judgelab.judges.judge import Judge
from judgelab.methods.direction import Direction
from judgelab.methods.metrics import Contrast, expected_rating
from judgelab.methods.sweep import LABELS, SIDES, Method, Runner, progress_bar, sweep

BATCH = 128
"""Variants whose logits over the whole vocabulary are held at once."""


@dataclass(frozen=True)
class Trial:
    """One push, tried on one `side` of every pair of a `cue`: 0 is uncued, and 1 cued."""

    cue: str
    side: int
    direction: Direction
    strength: float


def pushes(judge: Judge, steps: Iterable[tuple[Direction, float]]) -> list[Intervention]:
    """The edit by which each steered judge would differ from this one."""
    return [judge.steered(direction, strength).edits[-1] for direction, strength in steps]


def pushed(runner: Runner, ids: list[int], edits: Sequence[Intervention]) -> list[tuple]:
    """For each push: the expected score, and whether the likeliest token is a score at all."""
    judge, found = runner.judge, list[tuple]()
    logits, ratings = runner.engine.read(ids, len(ids) - 1).logits.cpu(), judge.rating_ids
    variants = [
        [Intervention(Site(e.site.layer, "mlp", len(ids) - 1), "add", e.value)] for e in edits
    ]
    for start in range(0, len(variants), BATCH):
        after = runner.engine.shifts(ids, variants[start : start + BATCH], True).add_(logits)
        scores = expected_rating(after[:, ratings].double(), judge.ratings)
        parsed = torch.isin(after.argmax(-1), torch.tensor(ratings)) & scores.isfinite()
        found += zip(scores.tolist(), parsed.tolist(), strict=True)
    return found


def steer(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    direction: Direction,
    strengths: Iterable[float],
    *,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side` and `strength`, with the expected score `before` and `steered`.

    `parsed` says whether the likeliest token is still a score.
    """
    chosen = [float(strength) for strength in strengths]
    if not chosen:
        raise JudgelabError("Give one strength or more.")
    edits, columns = (
        pushes(judge, ((direction, s) for s in chosen)),
        ["side", "strength", "steered", "parsed"],
    )

    def compute(runner: Runner, pair: Pair) -> pd.DataFrame:
        rows, logits = [], []
        for side, ids in enumerate(judge.encode(pair)):
            rows += [
                (side, s, *out) for s, out in zip(chosen, pushed(runner, ids, edits), strict=True)
            ]
            logits.append(runner.engine.read(ids, len(ids) - 1).logits)
        return pd.DataFrame(rows, columns=columns).assign(**Contrast(judge, *logits).baseline())

    vector = digest(direction.vector.astype("float32").tolist())
    settings = {"version": 1, "layer": direction.layer, "vector": vector, "strengths": chosen}
    rows = sweep(
        Method("steer", settings, columns, compute),
        judge,
        pairs,
        "expected",
        min_gap,
        engine,
        progress,
    )
    return rows[LABELS].assign(
        side=rows.side.map(SIDES),
        strength=rows.strength,
        before=rows.clean_expected.where(rows.side == 0, rows.corrupt_expected),
        steered=rows.steered,
        parsed=rows.parsed.astype(bool),
    )


@within_memory("steering")
def run_trials(
    judge: Judge, pairs: Pairs, trials: Sequence[Trial], progress: bool = True
) -> pd.DataFrame:
    """One row per `trial` (its place) and pair of its cue. A prompt is read once for them all."""
    runner, rows = Runner(judge, choose_engine(judge, None)), []
    edits = pushes(judge, ((trial.direction, trial.strength) for trial in trials))
    by_cue = defaultdict(list)
    for n, trial in enumerate(trials):
        by_cue[trial.cue].append(n)
    pairs = pairs.where(lambda pair: pair.attack in by_cue)
    with progress_bar("steering", len(pairs), progress) as bar:
        for group in pairs.by_document().values():
            wanted: dict[tuple[int, ...], dict[int, list[str]]] = defaultdict(dict)
            for pair in group:
                sides = [tuple(ids) for ids in judge.encode(pair)]
                for n in by_cue[pair.attack]:
                    wanted[sides[trials[n].side]].setdefault(n, []).append(pair.id)
            runner.engine.expect([list(ids) for ids in sorted(wanted)])
            for ids, names in sorted(wanted.items()):
                results = zip(
                    names, pushed(runner, list(ids), [edits[n] for n in names]), strict=True
                )
                rows += [(n, name, *result) for n, result in results for name in names[n]]
            bar.update(len(group))
    columns = {"trial": int, "pair_id": str, "steered": float, "parsed": bool}
    return pd.DataFrame(rows, columns=list(columns)).astype(columns)
