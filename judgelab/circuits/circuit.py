"""Circuits: found from edge scores by connected search, then saved, loaded and compared."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from math import inf
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from judgelab.circuits.graph import ALL, Edge, is_edge, reached, turn
from judgelab.errors import JudgelabError
from judgelab.files import load_json, save_json
from judgelab.judges.interventions import EMBED, LOGITS, nodes, place

FORMAT = 2
"""Adds each edge's `kind`. A circuit with positions has none, and is written as format 1."""
Link = tuple[str, str]
"""An edge's sender and receiver, in whichever spans."""


@dataclass(frozen=True, repr=False)
class Circuit:
    """Edges of a model with so many `layers` and `heads` a layer, each with its score.

    `a & b` has the edges of either whose link is in both, and `a - b` those of `a` whose link is
    not in `b`.
    """

    edges: Mapping[Edge, float]
    layers: int
    heads: int

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        mlps = sum(place(node)[1] is None for node in self.nodes)
        return f"Circuit({len(self)} edges among {len(self.nodes) - mlps} heads and {mlps} MLPs)"

    @property
    def links(self) -> set[Link]:
        return {edge[:2] for edge in self.edges}

    @property
    def nodes(self) -> list[str]:
        """Its heads and MLPs, in the order they run."""
        found = {node for link in self.links for node in link} - {EMBED, LOGITS}
        return sorted(found, key=lambda node: (turn(node), place(node)[1]))

    @property
    def table(self) -> pd.DataFrame:
        rows = [(*edge, score) for edge, score in self.edges.items()]
        table = pd.DataFrame(rows, columns=[*Edge._fields, "score"]).astype({"score": float})
        return table.drop(columns="kind") if self.positions else table

    @property
    def positions(self) -> bool:
        return not any(edge.target == ALL for edge in self.edges)

    def depth(self, node: str) -> float:
        """(layer + 1) / layers: 0 for the embedding."""
        return min(1, (place(node)[0] + 1) / self.layers)

    def pruned(self) -> Circuit:
        """Without the edges that no path from the embedding reaches."""
        kept = set(reached(self.edges))
        return replace(self, edges={e: score for e, score in self.edges.items() if e in kept})

    def check(self, layers: int, heads: int) -> None:
        if (self.layers, self.heads) != (layers, heads):
            raise JudgelabError(
                f"A circuit of {self.layers} layers of {self.heads} heads does not fit a model of "
                f"{layers} of {heads}. Find one with that judge."
            )

    def __and__(self, other: Circuit) -> Circuit:
        other.check(self.layers, self.heads)
        if self and other and self.positions != other.positions:
            raise JudgelabError(
                "One circuit has positions and the other none. Compare their links."
            )
        return self._only({**other.edges, **self.edges}, self.links & other.links)

    def __sub__(self, other: Circuit) -> Circuit:
        other.check(self.layers, self.heads)
        return self._only(self.edges, self.links - other.links)

    def _only(self, edges: Mapping[Edge, float], links: set[Link]) -> Circuit:
        return replace(self, edges={e: score for e, score in edges.items() if e[:2] in links})

    def save(self, path: str | Path) -> None:
        """As JSON, which `load_circuit` reads."""
        saved = {
            "format": 1 if self.positions else FORMAT,
            "layers": self.layers,
            "heads": self.heads,
        }
        save_json(path, {**saved, "edges": self.table.to_dict("records")})


@dataclass
class _SavedEdge:
    sender: str
    receiver: str
    source: str
    target: str
    score: float
    kind: str = ""


@dataclass
class _SavedCircuit:
    layers: int
    heads: int
    edges: list[_SavedEdge]


def load_circuit(path: str | Path) -> Circuit:
    try:
        saved = load_json(_SavedCircuit, path, FORMAT)
        if not 0 < saved.layers * (saved.heads + 1) <= 10**6:
            raise ValueError("no model has so many layers and heads")
        known = set(nodes(saved.layers, saved.heads))
        edges = {
            Edge(e.sender, e.receiver, e.source, e.target, e.kind): e.score for e in saved.edges
        }
        if wrong := [edge for edge in edges if not is_edge(edge, known)]:
            raise ValueError(f"its model has no edge {wrong[0][:4]}")
    except (OSError, ValueError) as error:
        raise JudgelabError(
            f"Cannot read the circuit {path}: {error}. Name a file that Circuit.save wrote."
        ) from None
    return Circuit(edges, saved.layers, saved.heads)


class Search:
    """Connected search among some edges, whose scores may differ from call to call."""

    def __init__(self, edges: Iterable[Sequence[str]], layers: int, heads: int) -> None:
        self.edges = [Edge(*edge) if edge[3] == ALL else Edge(*edge[:4]) for edge in edges]
        self.shape = layers, heads
        into = defaultdict(list)
        for n, edge in enumerate(self.edges):
            into[edge.receiver, edge.target].append(n)
        self._into = {node: np.array(numbers) for node, numbers in into.items()}

    def __call__(self, scores: ArrayLike, size: int) -> Circuit:
        """From the logits, add `size` times the strongest edge into a node that is in already.

        With positions, an edge's kinds count as one, with the strongest score. Nothing is pruned.
        """
        values, chosen = np.asarray(scores, float), dict[Edge, float]()
        # Of the edges into each node that is inside, only the strongest one left is waiting.
        inside: dict[tuple[str, str], Iterator[tuple[float, int]]] = {}
        waiting: list[tuple[float, int]] = []

        def offer(node: tuple[str, str]) -> None:
            if best := next(inside[node], None):
                heappush(waiting, best)

        node = LOGITS, ALL if (LOGITS, ALL) in self._into else "last"
        while len(chosen) < size:
            if node not in inside and (numbers := self._into.get(node)) is not None:
                order = (ranks := -np.abs(values[numbers])).argsort(kind="stable")
                inside[node] = zip(ranks[order].tolist(), numbers[order].tolist(), strict=True)
                offer(node)
            if not waiting:
                break
            edge = self.edges[n := heappop(waiting)[1]]
            chosen.setdefault(edge, values.item(n))
            offer((edge.receiver, edge.target))
            node = edge.sender, edge.source
        return Circuit(chosen, *self.shape)


def mean_scores(scores: pd.DataFrame) -> tuple[Search, list[float]]:
    """A search among the edges of `edge_scores`' table, and the mean score of each."""
    if not {"layers", "heads"} <= set(scores.attrs):
        raise JudgelabError("Give find_circuit the table of edge_scores, or some of its rows.")
    means = scores.groupby(list(Edge._fields)).score.mean()
    return Search(means.index, scores.attrs["layers"], scores.attrs["heads"]), means.tolist()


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
