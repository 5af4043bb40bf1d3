"""A model as a graph: its nodes, its edges, and the spans of a prompt in which they lie.

The nodes are "embed", each head ("a3.5" is head 5 of layer 3), each MLP ("m3") and "logits".
An edge *within* a span carries what its sender writes to the stream into its receiver. An edge
*across* has one head at both ends, and carries what it fetches from `source` into `target`.
Without positions there is one span, "all", and no edge across.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd

from judgelab.errors import JudgelabError
from judgelab.judges.interventions import EMBED, LOGITS, nodes, place

SPANS = ("instruction", "content", "request", "last")
ALL = "all"
INPUTS = ("q", "k", "v")
"""The kinds of edge into a head, within a span. An MLP and the logits have one input, "in"."""
ACROSS = ("query", "key", "value")


class Edge(NamedTuple):
    """In a circuit with positions, an edge has no `kind`: it stands for all between its ends."""

    sender: str
    receiver: str
    source: str
    target: str
    kind: str = ""

    @property
    def across(self) -> bool:
        return self.sender == self.receiver

    @property
    def forward(self) -> bool:
        """An edge from a later span to an earlier one has a number, and does not exist."""
        return self.source == self.target or SPANS.index(self.source) < SPANS.index(self.target)


def as_edges(given: Sequence[str]) -> list[Edge]:
    """All five fields, or a sender and a receiver at all positions, with any input of a head."""
    if isinstance(given, str) or len(given) not in (2, 3, 5):
        raise JudgelabError(f"Give an edge as (sender, receiver), with any input, not {given!r}.")
    if len(given) == 5:
        return [Edge(*given)]
    sender, receiver, *kinds = given
    usual = INPUTS if "." in str(receiver) else ["in"]
    return [Edge(sender, receiver, ALL, ALL, kind) for kind in kinds or usual]


PLACES = (*SPANS, ALL)
KINDS = ("", *INPUTS, "in", *ACROSS)


@dataclass(frozen=True)
class Edges:
    """Many edges as one array, with a row for each field of `Edge`, as places in `names`."""

    nodes: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, edges: pd.DataFrame | Iterable[Edge], known: list[str]) -> Edges:
        table = (
            edges
            if isinstance(edges, pd.DataFrame)
            else pd.DataFrame(list(edges), columns=Edge._fields)
        )
        columns = zip(Edge._fields, cls(known, np.empty(0)).names, strict=True)
        return cls(known, np.array([pd.Index(n).get_indexer(table[field]) for field, n in columns]))

    @property
    def names(self) -> list[Sequence[str]]:
        return [self.nodes, self.nodes, PLACES, PLACES, KINDS]

    @property
    def forward(self) -> np.ndarray:
        return self.codes[2] <= self.codes[3]

    def __getitem__(self, places: np.ndarray) -> Edges:
        return Edges(self.nodes, self.codes[:, places])

    def listed(self) -> list[Edge]:
        columns = (np.array(n, object)[c] for n, c in zip(self.names, self.codes, strict=True))
        return list(map(Edge, *columns))

    def table(self) -> pd.DataFrame:
        columns = zip(Edge._fields, self.names, self.codes, strict=True)
        return pd.DataFrame({field: pd.array(n, str).take(c) for field, n, c in columns})


def turn(node: str) -> float:
    """When a node runs. A layer's heads run together, and then its MLP."""
    layer, head = place(node)
    return layer + 0.5 * (head is None)


def is_edge(edge: Edge, known: Iterable[str]) -> bool:
    """Whether a model with the `known` nodes has this edge."""
    if edge.sender not in known or edge.receiver not in known:
        return False
    head = place(edge.receiver)[1] is not None
    if edge.source == edge.target == ALL:
        return edge.kind in (INPUTS if head else ["in"]) and turn(edge.sender) < turn(edge.receiver)
    if edge.source not in SPANS or edge.target not in SPANS:
        return False
    if edge.across:
        return head and edge.forward and edge.kind in ("", *ACROSS)
    ends = edge.source == edge.target and (edge.receiver != LOGITS or edge.target == "last")
    fits = edge.kind in ("", *(INPUTS if head else ["in"]))
    return ends and fits and turn(edge.sender) < turn(edge.receiver)


def reached(edges: Iterable[Edge]) -> list[Edge]:
    """Those edges that can carry anything of the embedding, in the order they run.

    A head's input reaches its output at that span and at later ones, by any edge across: the
    query, and the other keys that share the softmax, count as well as the source's own key.
    """
    writing = {(EMBED, span) for span in (*SPANS, ALL)}
    reading: dict[str, int] = {}  # each head's first span with an input
    kept = []
    for edge in sorted(edges, key=lambda edge: (turn(edge.receiver), edge.across)):
        span = 0 if edge.target == ALL else SPANS.index(edge.target)
        if edge.across:
            if reading.get(edge.receiver, len(SPANS)) > span:
                continue
        elif (edge.sender, edge.source) not in writing:
            continue
        if edge.across or edge.target == ALL or place(edge.receiver)[1] is None:
            writing.add((edge.receiver, edge.target))
        else:
            reading[edge.receiver] = min(span, reading.get(edge.receiver, span))
        kept.append(edge)
    return kept


class Numbering:
    """Gives a number to each edge that a pair can change: it leaves out the instruction's own.

    Each layer has three blocks of numbers: edges into its heads [span, sender, input, head], its
    heads' edges across [kind, head, source, target], and edges into its MLP [span, sender]. The
    edges into the logits come last.
    """

    def __init__(self, layers: int, heads: int, positions: bool = True) -> None:
        self.nodes = nodes(layers, heads)
        self._shapes = []
        self._spans = SPANS[1:] if positions else (ALL,)
        self._numbers = {node: n for n, node in enumerate(self.nodes)}
        live = len(self._spans)
        for layer in range(layers):
            below = 1 + layer * (heads + 1)
            across = len(ACROSS), heads, len(SPANS) if positions else 0, live
            self._shapes += [(live, below, len(INPUTS), heads), across, (live, below + heads)]
        self._shapes.append((len(self.nodes) - 1,))
        self._starts = list(accumulate(map(prod, self._shapes), initial=0))
        self.size = self._starts[-1]

    def codes(self, numbers: np.ndarray) -> Edges:
        """The edges of some rising numbers."""
        codes = np.empty((len(Edge._fields), len(numbers)), np.int16)
        bounds = np.searchsorted(numbers, self._starts)
        spans = np.array([*map(PLACES.index, self._spans)])
        into = KINDS.index("in")
        width = (len(self.nodes) - 2) // (len(self._shapes) // 3)
        for block in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[block], bounds[block + 1])
            index = np.unravel_index(numbers[own] - self._starts[block], self._shapes[block])
            layer, part = divmod(block, 3)
            first = 1 + layer * width  # the layer's first head
            fields: tuple
            if block == len(self._shapes) - 1:
                fields = index[0], len(self.nodes) - 1, spans[-1], spans[-1], into
            elif part == 1:
                kind, head, source, target = index
                fields = first + head, first + head, source, target + 1, into + 1 + kind
            elif part == 0:
                fields = index[1], first + index[3], spans[index[0]], spans[index[0]], 1 + index[2]
            else:
                fields = index[1], first + width - 1, spans[index[0]], spans[index[0]], into
            codes[:, own] = np.broadcast_arrays(*fields)
        return Edges(self.nodes, codes)

    def edge(self, number: int) -> Edge:
        return self.codes(np.array([number])).listed()[0]

    def number(self, edge: Edge) -> int:
        layer, head = place(edge.receiver)
        sender = self._numbers[edge.sender]
        span = self._spans.index(edge.target)
        index: tuple[int, ...]
        if edge.receiver == LOGITS:
            block = len(self._shapes) - 1
            index = (sender,)
        elif head is None:
            block = 3 * int(layer) + 2
            index = (span, sender)
        elif edge.across:
            index = ACROSS.index(edge.kind), head, SPANS.index(edge.source), span
            block = 3 * int(layer) + 1
        else:
            block = 3 * int(layer)
            index = (span, sender, INPUTS.index(edge.kind), head)
        return self._starts[block] + int(np.ravel_multi_index(index, self._shapes[block]))
