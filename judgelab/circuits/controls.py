"""The random circuits, links and nodes that serve as controls."""

from bisect import bisect_left
from random import Random

import pandas as pd

from judgelab.circuits.circuit import Circuit, Link, mean_scores
from judgelab.circuits.graph import turn
from judgelab.judges.interventions import EMBED, LOGITS, node_at, nodes, place
from judgelab.judges.judge import Judge

RANDOM = 30


def random_circuits(scores: pd.DataFrame, size: int) -> list[Circuit]:
    """Connected circuits of `size` edges, found with the table's scores dealt out at random."""
    (search, means), rng = mean_scores(scores), Random(0)

    def draw() -> Circuit:
        dealt = rng.sample(means, len(means))
        steps = bisect_left(range(len(dealt)), size, key=lambda n: len(search(dealt, n).pruned()))
        return search(dealt, steps).pruned()

    return [draw() for _ in range(RANDOM)]


def random_links(circuit: Circuit, keep_mlps: bool = False) -> list[set[Link]]:
    """As many links between the same layers, with each end any head or MLP of its layer.

    With `keep_mlps`, an MLP stays itself and a head stays a head.
    """
    rng = Random(0)

    def options(node: str) -> list[str]:
        layer, head = place(node)
        if node in (EMBED, LOGITS) or (keep_mlps and head is None):
            return [node]
        heads = [node_at(int(layer), n) for n in range(circuit.heads)]
        return heads + ([node_at(int(layer))] if not keep_mlps else [])

    def like(sender: str, receiver: str) -> list[Link]:
        if sender == receiver:
            return [(head, head) for head in options(sender) if "." in head]
        return [(a, b) for a in options(sender) for b in options(receiver) if turn(a) < turn(b)]

    choices, draws = [like(*link) for link in sorted(circuit.links)], []
    for _ in range(RANDOM):
        drawn: set[Link] = set()
        for links in sorted(choices, key=len):
            drawn.add(rng.choice([link for link in links if link not in drawn] or links))
        draws.append(drawn)
    return draws


def random_nodes(judge: Judge, like: list[str]) -> list[list[str]]:
    """Seeded groups of as many heads and as many MLPs, from all of the judge's."""
    every, rng = nodes(judge.layers, judge.heads)[1:-1], Random(0)
    kinds = [[[n for n in names if n[0] == kind] for names in (every, like)] for kind in "am"]
    return [[n for pool, own in kinds for n in rng.sample(pool, len(own))] for _ in range(RANDOM)]
