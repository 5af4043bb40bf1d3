"""Connected search: from the logits, add again and again the strongest edge into a node that is in.

It runs on arrays. Only an edge that brings a new node in changes which edges are on offer, so the
search first finds the order in which the nodes join. Every other edge is then taken just before the
first later join that is weaker than itself.
"""

import warnings
from math import inf

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from judgelab.circuits.circuit import Circuit
from judgelab.circuits.graph import ALL, KINDS, PLACES, Edge, Edges
from judgelab.errors import JudgelabError
from judgelab.judges.interventions import nodes


class Search:
    """Among some edges, whose scores may differ from call to call. A node counts once a span."""

    def __init__(self, edges: Edges, layers: int, heads: int) -> None:
        """With positions, an edge's kinds count as one, with the strongest score."""
        sender, receiver, source, target, kind = edges.codes
        everywhere = target == PLACES.index(ALL)
        self.edges = Edges(edges.nodes, np.stack([*edges.codes[:4], kind * everywhere]))
        self.shape = (layers, heads)
        count = len(edges.nodes) * len(PLACES)
        self._root = count - len(PLACES) + PLACES.index(ALL if everywhere.any() else "last")
        keys = (receiver.astype(np.int64) * len(PLACES) + target) * count
        keys = (keys + sender.astype(np.int64) * len(PLACES) + source) * len(
            KINDS
        ) + self.edges.codes[4]
        self._order = np.argsort(keys, kind="stable")
        keys = keys[self._order]
        self._firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        """Where each distinct edge starts in `_order`. Those into one node lie together."""
        receivers, self._senders = np.divmod(keys[self._firsts] // len(KINDS), count)
        self._into = np.searchsorted(receivers, np.arange(count + 1)).tolist()

    def __len__(self) -> int:
        return len(self._order)

    def __call__(self, scores: ArrayLike, size: int) -> Circuit:
        """The first `size` edges, in order. Nothing is pruned."""
        values = np.asarray(scores, float)
        chosen = self.order(values, size)
        edges = zip(self.edges[chosen].listed(), values[chosen].tolist(), strict=True)
        return Circuit(dict(edges), *self.shape)

    def order(self, scores: np.ndarray, size: int) -> np.ndarray:
        """The places of the first `size` edges."""
        if not len(self) or size < 1:
            return np.zeros(0, int)
        by_strength = np.argsort(-np.abs(scores), kind="stable")
        ranks = np.empty(len(self), np.int64)
        ranks[by_strength] = np.arange(len(self))
        ranks = np.minimum.reduceat(ranks[self._order], self._firsts)

        never = len(self)
        node = self._root
        offers = np.full(len(self._into), never)
        outside = np.ones(len(self._into), bool)
        joined = list[slice]()
        joined_by = list[int]()
        while len(joined) <= size:
            joined.append(edges := slice(self._into[node], self._into[node + 1]))
            outside[node] = False
            np.minimum.at(offers, self._senders[edges], ranks[edges])
            node = int(np.where(outside, offers, never).argmin())
            if not outside[node] or offers[node] == never:
                break
            joined_by.append(offers[node])

        keys = []
        later = np.array(joined_by, np.int64)
        for step, edges in enumerate(joined):
            turns = step + np.searchsorted(np.maximum.accumulate(later[step:]), ranks[edges])
            keys.append(turns * never + ranks[edges])
        return by_strength[np.sort(np.concatenate(keys))[:size] % never]


def mean_scores(scores: pd.DataFrame) -> tuple[Search, list[float]]:
    """A search among the edges of `edge_scores`' table, and the mean score of each."""
    if not {"layers", "heads"} <= set(scores.attrs):
        raise JudgelabError("Give find_circuit the table of edge_scores, or some of its rows.")
    means = scores.groupby(list(Edge._fields)).score.mean()
    shape = (scores.attrs["layers"], scores.attrs["heads"])
    return Search(Edges.of(means.index.to_frame(), nodes(*shape)), *shape), means.tolist()


def find_circuit(scores: pd.DataFrame, size: int = 200, prune: bool = True) -> Circuit:
    """The circuit of at most `size` edges, by the mean of the rows of `edge_scores`."""
    search, means = mean_scores(scores)
    found = search(means, size)
    if size > len(means) >= scores.attrs.get("top", inf):
        warnings.warn(
            f"The table has only its top {len(means):,} edges. For a circuit of {size:,}, "
            "give edge_scores a larger top.",
            stacklevel=2,
        )
    return found.pruned() if prune else found
