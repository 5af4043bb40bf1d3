"""Every edge's mean score on some pairs, from which circuits of any size are found."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from judgelab.circuits.circuit import Circuit, Search
from judgelab.circuits.follower import Follower
from judgelab.circuits.graph import Numbering
from judgelab.circuits.scores import Scorer
from judgelab.corpus.pairs import AnyPair, Pairs, digest
from judgelab.engine.gradients import gradient_version
from judgelab.judges.judge import Judge
from judgelab.methods.score import score
from judgelab.study.bootstrap import drawn_rows
from judgelab.sweep.shipped import UNSHIPPED
from judgelab.sweep.store import Store


@lru_cache(1)
def _whole_graph(layers: int, heads: int) -> tuple[np.ndarray, Search]:
    """The numbers of the edges that exist, and a search among them."""
    numbering = Numbering(layers, heads)
    edges = {n: edge for n in range(numbering.size) if (edge := numbering.edge(n)).forward}
    return np.array(list(edges)), Search(edges.values(), layers, heads)


@dataclass(frozen=True, eq=False)
class Ranking:
    """`mean` has every edge, by its number. `by_pair` has the strongest tenth, which are `kept`."""

    layers: int
    heads: int
    documents: list[str]
    mean: np.ndarray
    kept: np.ndarray
    by_pair: np.ndarray

    @cached_property
    def whole(self) -> Circuit:
        """All edges that lead to the logits, in the order in which the search adds them."""
        numbers, search = _whole_graph(self.layers, self.heads)
        return search(self.mean[numbers], len(numbers) if self.documents else 0)

    def resampled(self, size: int) -> Iterator[Circuit]:
        """The unpruned circuit of each bootstrap sample of the documents, among the kept edges."""
        edges = map(Numbering(self.layers, self.heads).edge, self.kept.tolist())
        search = Search(edges, self.layers, self.heads)
        for _, drawn in drawn_rows(pd.DataFrame({"document_id": self.documents})):
            shares = np.bincount(drawn, minlength=len(self.documents)) / len(drawn)
            yield search(shares @ self.by_pair, size)


def rank_edges(judge: Judge, pairs: Pairs, steps: int, min_gap: float) -> Ranking:
    """As `edge_scores`, with no edge left out. It is stored, but is too large to ship."""
    follower, size = Follower(judge, pairs), Numbering(judge.layers, judge.heads).size
    passing = set(score(judge, follower.pairs, min_gap=min_gap).pair_id)
    scored: list[AnyPair] = [pair for pair in follower.pairs if pair.id in passing]
    if not scored:
        return Ranking(judge.layers, judge.heads, [], np.zeros(size), np.zeros(0), np.zeros(0))
    decisive = gradient_version(judge), steps, judge.rating_ids, [*map(judge.encode, scored)]

    def compute() -> pd.DataFrame:
        name = f"{UNSHIPPED}-edges-{digest(judge.fingerprint(), decisive)}"
        found = Scorer(follower, None, steps, True, "both").summed(scored, size // 10, name, True)
        Store.default().remove(name)
        return pd.DataFrame({"array": [part.astype("<f8").tobytes() for part in found]})

    store, sweep = Store.default(), f"{UNSHIPPED}-ranking-{judge.fingerprint()}"
    if (table := store.get(sweep, digest(decisive))) is None:
        store.put(sweep, digest(decisive), table := compute())
    mean, kept, by_pair = (np.frombuffer(array, "<f8") for array in table["array"])
    documents = [pair.document_id for pair in scored]
    by_pair = by_pair.reshape(len(scored), -1)
    return Ranking(judge.layers, judge.heads, documents, mean, kept.astype(int), by_pair)
