"""The long runs behind the bias notebooks: fits, their resamples, steering controls and folds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import sklearn
from threadpoolctl import threadpool_limits

from judgelab.bias.activations import Activations
from judgelab.bias.answers import TRAIN
from judgelab.bias.cues import Cue
from judgelab.bias.directions import FAMILIES, Direction, Evidence, geometry
from judgelab.bias.steering import MEASURES, MODES, Trial, best, measured, run_trials
from judgelab.corpus.pairs import Pairs, digest
from judgelab.judges.judge import Judge
from judgelab.study.bootstrap import drawn_rows

Chosen = Mapping[tuple[str, str], tuple[Direction, float]]
"""A direction and a strength, by cue and mode."""
Directions = Mapping[tuple[str, int, str], Direction]
ESTIMATORS = [name for family in FAMILIES for name in family]
LENGTHS = ("length", "norm_change", "top_1", "top_5")
RANDOM, FOLDS = 30, 5
MULTIPLES = (0.5, 0.75, 1, 1.5)
"""Of the dev split's strength, among which each fold picks its own."""
one_thread = threadpool_limits.wrap(limits=1)
"""Thousands of tiny fits are several times slower on more."""


@one_thread
def fits(states: Activations, delta: float) -> pd.DataFrame:
    """A `vector` is 16-bit floats, and empty where an estimator had too few pairs.

    A neutral note is a null, so none of its pairs is filtered out.
    """
    rows = []
    for cue, polarity in states.table.groupby("cue", sort=False).polarity.first().items():
        for layer in states.layers:
            evidence = Evidence(states, str(cue), layer, delta if polarity else 0)
            table, vectors = evidence.table, evidence.vectors()
            counts = len(table), table.effective.sum(), table.core.sum(), evidence.scale
            for name in ESTIMATORS:
                vector = np.asarray(vectors.get(name, ()), "<f2").tobytes()
                rows.append((cue, layer, name, *counts, vector))
    columns = ["cue", "layer", "estimator", "pairs", "effective", "core", "scale", "vector"]
    return pd.DataFrame(rows, columns=columns)


def directions_in(fits: pd.DataFrame) -> dict[tuple[str, int, str], Direction]:
    return {
        (row.cue, row.layer, row.estimator): Direction(
            row.cue, row.layer, np.frombuffer(row.vector, "<f2"), row.estimator, row.scale
        )
        for row in fits.itertuples()
        if row.vector
    }


def core(states: Activations, cues: list[str], layer: int, delta: float) -> pd.DataFrame:
    tables = [Evidence(states, cue, layer, delta).table for cue in cues]
    return pd.DataFrame(
        {"pair_id": [name for t in tables for name in t.pair_id[t.core]]}, dtype=str
    )


@one_thread
@sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
def agreement(states: Activations, cues: list[str], layer: int, delta: float) -> pd.DataFrame:
    """All six are fitted again on each resample, with the core and the penalty as they were."""
    couples = list(combinations(ESTIMATORS, 2))
    kin = np.array([any({*couple} <= {*family} for family in FAMILIES) for couple in couples])
    rows = []
    for cue in cues:
        evidence = Evidence(states, cue, layer, delta)
        for draw, drawn in drawn_rows(evidence.table):
            if len(found := evidence.vectors(drawn)) == len(ESTIMATORS):
                cosines = np.array([found[a] @ found[b] for a, b in couples])
                rows.append((cue, draw, cosines[kin].mean(), cosines[~kin].mean()))
    return pd.DataFrame(rows, columns=["cue", "draw", "within", "across"])


@one_thread
def shuffled_geometry(states: Activations, layers: list[int]) -> pd.DataFrame:
    """`geometry` with the wordings dealt out to the cues at random, as a mean over the deals.

    Seen wordings stay seen. `named` is how often a pair's nearest bias is the one it was dealt to.
    """
    table, deals = states.table[states.table.polarity != 0], []
    wordings = table.groupby(["cue", "wording"])[["seen", "bias"]].first().reset_index("cue")
    places = table.groupby(["cue", "wording"]).ngroup().to_numpy()
    for seed in range(RANDOM):
        dealt, rng = np.arange(len(wordings)), np.random.RandomState(seed)
        for seen in wordings.seen.to_numpy(), ~wordings.seen.to_numpy():
            dealt[seen] = rng.permutation(dealt[seen])
        labels = wordings.iloc[dealt[places]]
        rows = table.assign(cue=labels.cue.to_numpy(), bias=labels.bias.to_numpy())
        found = geometry(replace(states, table=rows), layers)
        named = found.nearest == found.pair_id.map(rows.set_index("pair_id").bias)
        deals.append(found.assign(named=named, top_5=found.top_5**2))
    means = pd.concat(deals).groupby(["pair_id", "layer"])[["length", "top_5", "named"]].mean()
    return means.assign(top_5=means.top_5**0.5).reset_index()


def _rivals(
    own: Direction, directions: Directions, cues: Mapping[str, Cue]
) -> Iterator[tuple[str, Direction]]:
    """Other biases of the cue's polarity, its neutral note, and seeded random directions."""
    cue = cues[own.name]
    for other in cues.values():
        found = directions.get((other.name, own.layer, own.estimator))
        if found and other.name == cue.control(0):
            yield "neutral note", found
        elif found and other.polarity == cue.polarity and other.bias != cue.bias:
            yield "other bias", found
    for vector in np.random.RandomState(0).normal(size=(RANDOM, len(own.vector))):
        yield "random", Direction("random", own.layer, vector)


def with_controls(
    judge: Judge, pairs: Pairs, chosen: Chosen, directions: Directions, cues: Mapping[str, Cue]
) -> pd.DataFrame:
    """A row per pair and `trial`, which has a `mode` and a `kind` of direction.

    Controls push in the cue's own layer and as hard. The mode "cost" defends uncued answers.
    """
    named = []
    for (cue, mode), (own, strength) in chosen.items():
        for kind, direction in [("own", own), *_rivals(own, directions, cues)]:
            named.append((mode, kind, Trial(cue, MODES.index(mode), direction, strength)))
        if mode == "defence":
            named.append(("cost", "own", Trial(cue, 0, own, strength)))
    trials = pd.DataFrame(named, columns=["mode", "kind", "trial"])
    trials["strength"] = [trial.strength for trial in trials.trial]
    rows = run_trials(judge, pairs, list(trials.pop("trial")))
    return rows.join(trials, "trial").sort_values("trial", kind="stable")


def folds(
    judge: Judge,
    states: Activations,
    pairs: Pairs,
    chosen: Chosen,
    delta: float,
    notes: Mapping[str, str],
) -> pd.DataFrame:
    """Each fold fits the defence's direction and strength again, without a fifth of the questions.

    A pair is `steered` twice: by the fold that left it out, which is `held_out`, and by the next.
    A fold that has no direction or no helpful strength leaves its scores as they were. A cue that
    is in `notes` is defended by the direction of the neutral note named there.
    """
    questions = sorted(pairs.by_document(), key=digest)
    left_out, trials, numbers = [questions[n::FOLDS] for n in range(FOLDS)], [], []
    defences = {
        cue: found for (cue, mode), found in chosen.items() if mode == "defence" and found[1]
    }
    for cue, (own, strength) in defences.items():
        for fold, without in enumerate(left_out):
            source, least = (notes[cue], 0.0) if cue in notes else (cue, delta)
            fitted = Evidence(states, source, own.layer, least, without).directions()
            for multiple in MULTIPLES if own.estimator in fitted else ():
                trials.append(Trial(cue, 1, fitted[own.estimator], multiple * strength))
                numbers.append(fold)
    runs = run_trials(judge, pairs, trials).merge(states.table, on="pair_id")
    runs["fold"], parts = runs.trial.map(dict(enumerate(numbers))), []
    for cue, rows in states.table[states.table.split == TRAIN].groupby("cue"):
        for fold, without in enumerate(left_out) if cue in defences else ():
            own_runs = runs[(runs.cue == cue) & (runs.fold == fold)]
            seen = own_runs[~own_runs.document_id.isin(without)].groupby("trial")
            tried = pd.DataFrame([measured(r, 1) for _, r in seen], list(seen.groups), MEASURES)
            picked = own_runs[own_runs.trial == best(tried)].set_index("pair_id").steered
            scores = rows.assign(steered=rows.pair_id.map(picked).fillna(rows.corrupt))
            for held_out, names in ((True, without), (False, left_out[fold - 1])):
                parts.append(scores[scores.document_id.isin(names)].assign(held_out=held_out))
    columns = {"pair_id": str, "held_out": bool, "steered": float}
    return (
        (pd.concat(parts) if parts else pd.DataFrame()).reindex(columns=[*columns]).astype(columns)
    )
