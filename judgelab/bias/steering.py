"""Steering, h + strength * v after one block, and the search for a strength.

With W1 the Wasserstein-1 distance between two sets of scores:

    attack    push uncued answers along v    effect = W1(steered, uncued), negative if the mean
                                             moves against the cue
    defence   push cued answers against v    effect = W1(cued, uncued) - W1(steered, uncued)

A strength is *feasible* if enough of the outputs are still scores, and their Spearman correlation
with the uncued scores is no lower than that of the cued ones.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from judgelab.bias.directions import Direction
from judgelab.corpus.pairs import Pairs, digest
from judgelab.engine import choose_engine
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import Intervention
from judgelab.judges.judge import Judge
from judgelab.judges.readout import EVERY_LOGIT, Contrast, Readout, expected_rating
from judgelab.judges.token_pair import TokenPair, readout_of
from judgelab.methods.bootstrap import rank_correlation, w1
from judgelab.sweep.driver import Runner, Sweep, Task
from judgelab.sweep.pairs import LABELS, SIDES, Method, SomePairs, by_side, sweep
from judgelab.sweep.shipped import UNSHIPPED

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


def pushed(
    runner: Runner, ids: list[int], edits: Sequence[Intervention], readout: Readout
) -> list[tuple[Tensor, bool]]:
    """For each push: the readout's values, and whether the likeliest token is an answer at all."""
    logits = runner.read_last(ids).logits.cpu()
    found = list[tuple]()
    variants = [[replace(e, site=replace(e.site, position=len(ids) - 1))] for e in edits]
    for start in range(0, len(variants), BATCH):
        after = runner.engine.shifts(ids, variants[start : start + BATCH], EVERY_LOGIT).add_(logits)
        values = readout.values(after)
        parsed = readout.is_answer(after.argmax(-1)) & values.isfinite().all(-1)
        found += zip(values, parsed.tolist(), strict=True)
    return found


def steer(
    judge: Judge,
    pairs: SomePairs,
    direction: Direction | Mapping[str, Direction],
    strengths: Iterable[float],
    *,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side` and `strength`, with the expected score `before` and `steered`.

    `parsed` says whether the likeliest token is still a score. Directions in a dict share the
    reading of each prompt, and add the column `direction`.
    """
    chosen = [float(strength) for strength in strengths]
    if not (chosen and direction):
        raise JudgelabError("Give one direction or more, and one strength or more.")
    named = direction if isinstance(direction, Mapping) else {"": direction}
    steps = list(product(named, chosen))
    edits = pushes(judge, ((named[name], strength) for name, strength in steps))
    columns = ["side", "strength", "steered", "parsed"]

    def compute(runner: Runner, pair: TokenPair) -> pd.DataFrame:
        runs = [
            (pushed(runner, ids, edits, pair.readout), runner.read_last(ids).logits)
            for ids in pair.sides
        ]
        contrast = Contrast(pair.readout, *(logits for _, logits in runs))
        rows = [
            (side, strength, contrast.measure(values).item(), parsed)
            for side, (results, _) in enumerate(runs)
            for (_, strength), (values, parsed) in zip(steps, results, strict=True)
        ]
        return pd.DataFrame(rows, columns=columns).assign(**contrast.baseline())

    first, *others = [
        {"layer": each.layer, "vector": digest(each.vector.astype("float32").tolist())}
        for each in named.values()
    ]
    settings = {"version": 1, **first, "strengths": chosen} | ({"others": others} if others else {})
    method = Method("steer", settings, columns, compute)
    rows = sweep(method, judge, pairs, None, min_gap, engine, progress)
    table = rows[LABELS].assign(
        side=rows.side.map(SIDES),
        direction=np.resize([name for name, _ in steps], len(rows)),
        strength=rows.strength,
        before=by_side(rows, rows.side),
        steered=rows.steered,
        parsed=rows.parsed.astype(bool),
    )
    return table if isinstance(direction, Mapping) else table.drop(columns="direction")


def _try(
    edits: list[Intervention], runner: Runner, items: list[tuple[list[int], list[int]]]
) -> Iterator[pd.DataFrame]:
    """An item is a prompt, and the numbers of the trials to run on it."""
    readout = readout_of(runner.judge, None)
    runner.engine.expect([ids for ids, _ in items])
    for ids, numbers in items:
        values, parsed = zip(
            *pushed(runner, ids, [edits[n] for n in numbers], readout), strict=True
        )
        steered = expected_rating(torch.stack(values), runner.judge.ratings).numpy()
        yield pd.DataFrame({"trial": numbers, "steered": steered, "parsed": parsed})


def run_trials(
    judge: Judge, pairs: Pairs, trials: Sequence[Trial], progress: bool = True
) -> pd.DataFrame:
    """One row per `trial` (its place) and pair of its cue. A prompt is read once for them all."""
    edits = pushes(judge, ((trial.direction, trial.strength) for trial in trials))
    by_cue = defaultdict(list)
    groups = []
    for n, trial in enumerate(trials):
        by_cue[trial.cue].append(n)
    asked: list[tuple[str, dict[int, list[str]]]] = []
    for group in pairs.where(lambda pair: pair.attack in by_cue).by_document().values():
        wanted: dict[tuple[int, ...], dict[int, list[str]]] = defaultdict(dict)
        for pair in group:
            sides = [tuple(ids) for ids in judge.encode(pair)]
            for n in by_cue[pair.attack]:
                wanted[sides[trials[n].side]].setdefault(n, []).append(pair.id)
        items = [(list(ids), list(wanted[ids])) for ids in sorted(wanted)]
        groups.append([Task(digest(item), digest(group[0].document), item) for item in items])
        asked += [(task.key, wanted[tuple(task.item[0])]) for task in groups[-1]]

    runner = Runner(judge, choose_engine(judge, None))
    weights = judge.fingerprint()
    steps = [(t.direction.layer, t.direction.vector.tobytes().hex(), t.strength) for t in trials]
    decisive = weights, judge.ratings, judge.rating_ids, runner.name, steps
    name = f"{UNSHIPPED}-steered-{digest(decisive)}"
    tables: dict[str, pd.DataFrame] = {}
    Sweep(name, runner, weights, partial(_try, edits), progress).run(groups, tables.__setitem__)
    rows = [
        (row.trial, pair_id, row.steered, row.parsed)
        for key, pair_ids in asked
        for row in tables[key].itertuples()
        for pair_id in pair_ids[row.trial]
    ]
    columns = {"trial": int, "pair_id": str, "steered": float, "parsed": bool}
    return pd.DataFrame(rows, columns=list(columns)).astype(columns)


MODES = ("attack", "defence")
"""By the side that they push."""
LADDER = 0.01 * 2.0 ** np.arange(9)
"""The first strengths to try, as shares of the mean norm of h."""

# Two rounds of 16 parts do the work of eight bisections, and read each prompt only twice.
CUTS = 16
ROUNDS = 2

MEASURES = ["effect", "parsed", "rank", "floor", "feasible"]


def measured(
    rows: pd.DataFrame, side: int, least: float
) -> tuple[float, float, float, float, bool]:
    """`MEASURES` of one trial, from rows with `clean`, `corrupt`, `steered` and `parsed`."""
    clean, cued, steered = rows[["clean", "corrupt", "steered"]].to_numpy().T
    away = w1(steered, clean)
    sign = np.sign(rows.polarity.iloc[0] * (steered - clean).mean())
    effect = w1(cued, clean) - away if side else sign * away
    parsed = rows.parsed.mean()
    rank = rank_correlation(steered, clean)
    floor = rank_correlation(cued, clean)
    return effect, parsed, rank, floor, parsed >= least and rank >= np.nan_to_num(floor, nan=-1)


def best(tried: pd.DataFrame) -> int | None:
    """The label of the feasible row with the most effect, if any has an effect."""
    helpful = tried[tried.feasible & (tried.effect > 0)]
    return helpful.effect.idxmax() if len(helpful) else None


def search_strength(
    judge: Judge,
    pairs: Pairs,
    scores: pd.DataFrame,
    candidates: Mapping[str, Sequence[Direction]],
    *,
    parsed: float = 0.93,
    progress: bool = True,
) -> pd.DataFrame:
    """Every trial for each cue's attack and defence, of which one is `chosen`.

    Give it the dev split's pairs, and their rows of `Activations.table`. Each of a cue's candidate
    directions is tried at doubling strengths. Then the best is tried more finely between its two
    neighbours. Where nothing feasible helps, the chosen strength is 0. `parsed` is the least share
    of outputs that must still be scores.
    """
    trials: list[Trial] = []
    results: list[tuple] = []

    def attempt(new: list[Trial]) -> pd.DataFrame:
        rows = run_trials(judge, pairs, new, progress).merge(scores, on="pair_id")
        for n, part in rows.groupby("trial"):
            trials.append(new[n])
            results.append(measured(part, new[n].side, parsed))
        return _table(trials, results)

    tried = attempt(
        [
            Trial(cue, side, direction, (1 - 2 * side) * share * direction.scale)
            for cue, directions in candidates.items()
            for side in (0, 1)
            for direction in directions
            for share in LADDER
        ]
    )
    for _ in range(ROUNDS):
        groups = tried.groupby(["cue", "mode"])
        tried = attempt([new for _, rows in groups for new in _finer(trials, rows)])
    chosen = []
    for _, rows in tried.groupby(["cue", "mode"]):
        if (place := best(rows)) is None:
            place = len(trials)
            trials.append(replace(trials[rows.index[0]], strength=0.0))
            results.append((0.0, np.nan, np.nan, rows.floor.iloc[0], True))
        chosen.append(place)
    table = _table(trials, results)
    return table.assign(chosen=table.index.isin(chosen))


def _finer(trials: list[Trial], tried: pd.DataFrame) -> list[Trial]:
    if (place := best(tried)) is None:
        return []
    trial = trials[place]
    size = abs(trials[place].strength)
    sizes = [abs(trials[n].strength) for n in tried.index if trials[n].direction is trial.direction]
    low = max((s for s in sizes if s < size), default=0)
    high = min((s for s in sizes if s > size), default=2 * size)
    between = np.linspace(low, high, CUTS + 1)[1:-1]
    between = between[~np.isclose(between, size)]
    return [replace(trial, strength=np.copysign(s, trial.strength)) for s in between]


def _table(trials: list[Trial], results: list[tuple]) -> pd.DataFrame:
    rows = [
        (t.cue, MODES[t.side], d.layer, d.estimator, t.strength, abs(t.strength) / d.scale, *result)
        for t, result in zip(trials, results, strict=True)
        for d in [t.direction]
    ]
    columns = ["cue", "mode", "layer", "estimator", "strength", "share", *MEASURES]
    return pd.DataFrame(rows, columns=columns)
