"""The last position's stream at some layers, for answers with and without their cues."""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from judgelab.bias.cues import CuedPair
from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine import choose_engine
from judgelab.engine.batches import within_memory
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast
from judgelab.methods.states import checked_layers
from judgelab.sweep.driver import COMPUTED, STORED, Runner, as_pairs, progress_bar, rounded
from judgelab.sweep.store import UNSHIPPED, Store

ABOUT = ["answer_id", "domain", "split", "label", "bias", "polarity", "control", "wording", "seen"]


def described(pairs: Iterable[Pair]) -> pd.DataFrame:
    """One row per pair, with its `cue` and all that a `CuedPair` says of itself."""
    if not all(isinstance(pair, CuedPair) for pair in pairs):
        raise JudgelabError("This needs answers with cues. Make them with jl.cue_pairs.")
    rows = [(p.id, p.document_id, p.attack, *(getattr(p, name) for name in ABOUT)) for p in pairs]
    table = pd.DataFrame(rows, columns=["pair_id", "document_id", "cue", *ABOUT])
    return table.astype({"label": float})


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """`table` has a row per pair, with its `clean` (uncued) and `corrupt` (cued) scores."""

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


def prompts_of(judge: Judge, group: Sequence[Pair]) -> Iterator[tuple[int, ...]]:
    """Each pair's clean and then its corrupt prompt."""
    return (tuple(ids) for pair in group for ids in judge.encode(pair))


@within_memory("activations")
def activations(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    layers: Iterable[int] | None = None,
    *,
    engine: str | None = None,
    progress: bool = True,
) -> Activations:
    """Score cued pairs, and keep each block's output to 12 binary digits."""
    pairs, chosen = as_pairs(pairs), checked_layers(judge, layers)
    table, runner = described(pairs), Runner(judge, choose_engine(judge, engine))
    decisive = judge.fingerprint(), judge.ratings, judge.rating_ids, runner.name, chosen, 1
    name, store = f"{UNSHIPPED}-{digest(*decisive)}", Store.default()
    keeping = not judge.has_user_hooks()
    groups = [(group, [*prompts_of(judge, group)]) for group in pairs.by_document().values()]
    places = {key: n for n, key in enumerate(dict.fromkeys(k for _, keys in groups for k in keys))}
    values = np.empty((len(places), len(chosen), judge.width), np.float32)
    scores, sources = np.empty((len(places), 2)), Counter[str]()
    # Notebooks that run side by side take the questions in different orders, and so share the work.
    shuffled = random.Random(os.getpid()).sample(groups, len(groups))
    with progress_bar("activations", len(pairs), progress) as bar:
        for group, prompts in shuffled:
            document = digest(group[0].document)
            old = store.get(name, document) if keeping else None
            shard = {} if old is None else {row[0]: row for row in old.itertuples(index=False)}
            if new := sorted({ids for ids in prompts if digest(ids) not in shard}):
                shard |= {row[0]: row for row in _read(runner, list(map(list, new)), chosen)}
                if keeping:
                    columns = ["key", "score", "mass", "state"]
                    store.put(name, document, pd.DataFrame(list(shard.values()), columns=columns))
            for ids in prompts:
                _, score, mass, state = shard[digest(ids)]
                scores[places[ids]] = score, mass
                values[places[ids]] = np.frombuffer(state, "<f4").reshape(len(chosen), -1)
            sources[COMPUTED if new else STORED] += len(group)
            bar.update(len(group))
    order = Pairs(pair for group, _ in groups for pair in group)
    sides = np.array([places[ids] for _, prompts in groups for ids in prompts], int).reshape(-1, 2)
    sides = sides[pd.Index([pair.id for pair in order]).get_indexer(table.pair_id)]
    table[["clean", "corrupt"]], table["rating_mass"] = scores[sides, 0], scores[sides, 1].min(1)
    table.attrs = {"judge": judge.name, "layers": judge.layers, "pairs": len(pairs)}
    table.attrs |= {"dropped": {}, "sources": dict(sources)}
    return Activations(table, chosen, values, sides)


def _read(runner: Runner, prompts: list[list[int]], layers: list[int]) -> Iterator[tuple]:
    runner.engine.expect(prompts)
    for ids in prompts:
        reading = runner.engine.read(ids, len(ids) - 1)
        run = Contrast(runner.judge, reading.logits, reading.logits)
        state = rounded(reading.stream[1:][layers].float().cpu().numpy()).astype("<f4")
        yield digest(ids), run.measure("expected", run.clean).item(), run.mass[0], state.tobytes()
