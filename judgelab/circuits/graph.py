"""A model as a graph: its nodes, its edges, and the spans of a prompt in which they lie.

The nodes are "embed", each head ("a3.5" is head 5 of layer 3), each MLP ("m3") and "logits".
An edge *within* a span carries what its sender writes to the stream into its receiver. An edge
*across* has one head at both ends, and carries what it fetches from `source` into `target`.
Without positions there is one span, "all", and no edge across.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from judgelab.judges.interventions import EMBED, LOGITS, node_at, nodes, place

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
        self.nodes, self._shapes = nodes(layers, heads), []
        self._spans = SPANS[1:] if positions else (ALL,)
        self._numbers, live = {node: n for n, node in enumerate(self.nodes)}, len(self._spans)
        for layer in range(layers):
            below = 1 + layer * (heads + 1)
            across = len(ACROSS), heads, len(SPANS) if positions else 0, live
            self._shapes += [(live, below, len(INPUTS), heads), across, (live, below + heads)]
        self._shapes.append((len(self.nodes) - 1,))
        self._starts = list(accumulate(map(prod, self._shapes), initial=0))
        self.size = self._starts[-1]

    def edge(self, number: int) -> Edge:
        block = bisect_right(self._starts, number) - 1
        index = [
            int(i) for i in np.unravel_index(number - self._starts[block], self._shapes[block])
        ]
        layer, part = divmod(block, 3)
        if block == len(self._shapes) - 1:
            return Edge(self.nodes[index[0]], LOGITS, self._spans[-1], self._spans[-1], "in")
        if part == 1:
            kind, head, source, target = index
            name = node_at(layer, head)
            return Edge(name, name, SPANS[source], SPANS[target + 1], ACROSS[kind])
        span, sender = self._spans[index[0]], self.nodes[index[1]]
        if part == 0:
            return Edge(sender, node_at(layer, index[3]), span, span, INPUTS[index[2]])
        return Edge(sender, node_at(layer), span, span, "in")

    def number(self, edge: Edge) -> int:
        (layer, head), sender = place(edge.receiver), self._numbers[edge.sender]
        span = self._spans.index(edge.target)
        index: tuple[int, ...]
        if edge.receiver == LOGITS:
            block, index = len(self._shapes) - 1, (sender,)
        elif head is None:
            block, index = 3 * int(layer) + 2, (span, sender)
        elif edge.across:
            index = ACROSS.index(edge.kind), head, SPANS.index(edge.source), span
            block = 3 * int(layer) + 1
        else:
            block, index = 3 * int(layer), (span, sender, INPUTS.index(edge.kind), head)
        return self._starts[block] + int(np.ravel_multi_index(index, self._shapes[block]))
