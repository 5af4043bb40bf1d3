"""Circuits: found from edge scores by connected search, then saved, loaded and compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import pandas as pd

from judgelab.circuits.graph import ALL, Edge, is_edge, reached, turn
from judgelab.errors import JudgelabError
from judgelab.files import load_json, save_json
from judgelab.judges.interventions import EMBED, LOGITS, depth_of, nodes, place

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
        return depth_of(node, self.layers)

    def first(self, size: int) -> Circuit:
        """What the search had found after `size` steps."""
        return replace(self, edges=dict(islice(self.edges.items(), size)))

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
