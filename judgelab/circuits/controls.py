"""The random circuits, links and nodes that serve as controls."""

from bisect import bisect_left
from functools import cache
from random import Random

import pandas as pd

from judgelab.circuits.circuit import Circuit, Link
from judgelab.circuits.graph import turn
from judgelab.circuits.search import mean_scores
from judgelab.judges.interventions import EMBED, LOGITS, depth_of, node_at, nodes, place
from judgelab.judges.judge import Judge

RANDOM = 30


def random_circuits(scores: pd.DataFrame, size: int) -> list[Circuit]:
    """Connected circuits of `size` edges, found with the table's scores dealt out at random."""
    search, means = mean_scores(scores)
    rng = Random(0)

    def draw() -> Circuit:
        whole = search(rng.sample(means, len(means)), len(means))
        steps = bisect_left(range(len(means)), size, key=lambda n: len(whole.first(n).pruned()))
        return whole.first(steps).pruned()

    return [draw() for _ in range(RANDOM)]


def random_links(circuit: Circuit) -> list[set[Link]]:
    """As many links between the same layers, with each end any head or MLP of its layer."""
    rng = Random(0)

    @cache
    def options(node: str) -> tuple[str, ...]:
        if node in (EMBED, LOGITS):
            return (node,)
        return tuple(node_at(int(place(node)[0]), n) for n in [*range(circuit.heads), None])

    @cache
    def pool(senders: tuple[str, ...], receivers: tuple[str, ...], across: bool) -> list[Link]:
        if across:
            return [(head, head) for head in senders if "." in head]
        return [(a, b) for a in senders for b in receivers if turn(a) < turn(b)]

    # Links between the same layers share one pool, and no two pools share a link.
    kinds = [(options(a), options(b), a == b) for a, b in sorted(circuit.links)]
    kinds.sort(key=lambda kind: len(pool(*kind)))

    def draw() -> set[Link]:
        left = {kind: pool(*kind).copy() for kind in set(kinds)}
        return {links.pop(rng.randrange(len(links))) for links in map(left.__getitem__, kinds)}

    return [draw() for _ in range(RANDOM)]


def random_nodes(judge: Judge, like: list[str], deeper_than: float = 0) -> list[list[str]]:
    """Seeded groups of as many heads and as many MLPs, from all of the judge's past that depth."""
    every = nodes(judge.layers, judge.heads)[1:-1]
    deep = [node for node in every if depth_of(node, judge.layers) > deeper_than]
    rng = Random(0)
    kinds = [[[n for n in names if n[0] == kind] for names in (deep, like)] for kind in "am"]
    return [[n for pool, own in kinds for n in rng.sample(pool, len(own))] for _ in range(RANDOM)]
