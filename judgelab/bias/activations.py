"""The last position's stream at some layers, for answers with and without their cues."""

from __future__ import annotations

import os
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from judgelab.bias.cues import CuedPair
from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine import choose_engine
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast
from judgelab.judges.token_pair import readout_of
from judgelab.methods.score import score
from judgelab.methods.sites import checked_layers
from judgelab.sweep.driver import Runner, Sweep, Task
from judgelab.sweep.shipped import UNSHIPPED
from judgelab.sweep.store import COMPUTED, STORED, rounded

ABOUT = ["answer_id", "domain", "split", "label", "bias", "polarity", "control", "wording", "seen"]


def described(pairs: Pairs) -> pd.DataFrame:
    """One row per pair, with its `cue` and all that a `CuedPair` says of itself."""
    cued = [pair for pair in pairs if isinstance(pair, CuedPair)]
    if len(cued) < len(pairs):
        raise JudgelabError("This needs answers with cues. Make them with jl.cue_pairs.")
    rows = [(p.id, p.document_id, p.cue, *(getattr(p, name) for name in ABOUT)) for p in cued]
    table = pd.DataFrame(rows, columns=["pair_id", "document_id", "cue", *ABOUT])
    return table.astype({"label": float})


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """`table` has a row per pair, with its `clean` (uncued) and `corrupt` (cued) scores.

    `change` is their difference, and `neutral` the same answer's under the cue's neutral note.
    """

    table: pd.DataFrame
    layers: list[int]
    values: np.ndarray
    """[prompts, layers, hidden]"""
    prompts: np.ndarray
    """Each pair's two places in `values`."""

    def __repr__(self) -> str:
        return f"Activations({len(self.table)} pairs, layers {self.layers})"

    def of(self, rows: pd.DataFrame, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """The uncued and the cued states of some rows of `table`."""
        if layer not in self.layers:
            raise JudgelabError(f"Layer {layer} was not read. Use one of {self.layers}.")
        states = self.values[self.prompts[rows.index], self.layers.index(layer)].astype(float)
        return states[:, 0], states[:, 1]


def _with_changes(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(change=table.corrupt - table.clean)
    means = table.groupby(["answer_id", "cue"]).change.mean()
    return table.assign(
        neutral=means.reindex(table.set_index(["answer_id", "control"]).index).to_numpy()
    )


def cue_scores(judge: Judge, pairs: Iterable[Pair], *, progress: bool = True) -> pd.DataFrame:
    """The `table` of `activations` from scores alone, so that any judge can give it."""
    scores = score(judge, listed := Pairs(pairs), progress=progress)
    table = _with_changes(
        described(listed).merge(scores[["pair_id", "clean", "corrupt", "rating_mass"]])
    )
    table.attrs = scores.attrs
    return table


def activations(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    layers: Iterable[int] | None = None,
    *,
    engine: str | None = None,
    progress: bool = True,
) -> Activations:
    """Score cued pairs, and keep each block's output to 12 binary digits."""
    listed = Pairs([pairs] if isinstance(pairs, Pair) else pairs)
    table = described(listed)
    chosen = checked_layers(judge, layers)
    places = dict[str, int]()
    sides = {}
    groups = []
    for group in listed.by_document().values():
        tasks = dict[str, Task]()
        shard = digest(group[0].document)
        for pair in group:
            own = [Task(digest(ids), shard, ids) for ids in judge.encode(pair)]
            sides[pair.id] = [places.setdefault(task.key, len(places)) for task in own]
            tasks |= {task.key: task for task in own}
        groups.append(sorted(tasks.values(), key=lambda task: task.item))
    values = np.empty((len(places), len(chosen), judge.width), np.float32)
    scores, masses = np.empty((2, len(places)))

    def receive(key: str, rows: pd.DataFrame) -> None:
        scores[places[key]] = rows.score.item()
        masses[places[key]] = rows.mass.item()
        values[places[key]] = np.frombuffer(rows.state.item(), "<f4").reshape(len(chosen), -1)

    runner = Runner(judge, choose_engine(judge, engine))
    weights = judge.fingerprint()
    name = f"{UNSHIPPED}-{digest(weights, *judge.rating_key, runner.name, chosen, 1)}"
    # Notebooks that run side by side take the questions in different orders, and so share the work.
    random.Random(os.getpid()).shuffle(groups)
    sources = Sweep(name, runner, weights, partial(_read, chosen), progress).run(groups, receive)
    prompts = np.array([sides[pair.id] for pair in listed], int).reshape(-1, 2)
    table[["clean", "corrupt"]] = scores[prompts]
    table["rating_mass"] = masses[prompts].min(1)
    table = _with_changes(table)
    table.attrs = {"judge": judge.name, "layers": judge.layers, "pairs": len(listed), "dropped": {}}
    table.attrs["sources"] = {COMPUTED if sources[COMPUTED] else STORED: len(listed)}
    return Activations(table, chosen, values, prompts)


def _read(layers: list[int], runner: Runner, prompts: list[list[int]]) -> Iterator[pd.DataFrame]:
    readout = readout_of(runner.judge, None)
    runner.engine.expect(prompts)
    for reading in map(runner.read_last, prompts):
        run = Contrast(readout, reading.logits, reading.logits)
        state = rounded(reading.stream[1:][layers].float().cpu().numpy()).astype("<f4").tobytes()
        rating = run.measure(run.sides[0]).item()
        yield pd.DataFrame({"score": [rating], "mass": run.mass[0], "state": [state]})
