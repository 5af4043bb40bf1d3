"""From edge scores to a faithful circuit, and from several circuits to their shared nodes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from judgelab.circuits.circuit import Circuit
from judgelab.circuits.faithfulness import faithfulness, recovered
from judgelab.circuits.graph import Edge
from judgelab.circuits.search import mean_scores
from judgelab.judges.judge import Judge
from judgelab.methods.bootstrap import drawn_rows
from judgelab.sweep.pairs import SomePairs


def smallest(
    judge: Judge, pairs: SomePairs, scores: pd.DataFrame, faithful: float = 0.8
) -> Circuit:
    """The search's first edges that reach that strict faithfulness on `pairs`, before pruning.

    It bisects among sizes that grow by half from 25. The circuit is empty if none is enough.
    """
    search, means = mean_scores(scores)
    whole = search(means, len(means))
    growing = (round(25 * 1.5**n) for n in range(60))
    sizes = [*(size for size in growing if size < len(whole)), len(whole)]

    def is_enough(size: int) -> bool:
        runs = faithfulness(judge, pairs, whole.first(size).pruned(), min_gap=0)
        return recovered(runs)[0] >= faithful

    return whole.first([*sizes, 0][bisect_left(sizes, True, key=is_enough)])


def shared_nodes(circuits: Iterable[Circuit], deeper_than: float = 0.4) -> list[str]:
    """The heads and MLPs past that depth which are in all the circuits, strongest first.

    A node's strength is the share of a circuit's score that it sends, summed over the circuits.
    """
    pruned = [circuit.pruned() for circuit in circuits]
    sent = defaultdict[str, float](float)
    for circuit in pruned:
        total = sum(map(abs, circuit.edges.values())) or 1
        for edge, score in circuit.edges.items():
            if not edge.across:
                sent[edge.sender] += abs(score) / total
    shared = set.intersection(*(set(circuit.nodes) for circuit in pruned))
    deep = [node for node in sorted(shared) if pruned[0].depth(node) > deeper_than]
    return sorted(deep, key=lambda node: -sent[node])


def resampled_links(scores: pd.DataFrame, size: int) -> Iterator[tuple[int, pd.DataFrame]]:
    """Search again on each bootstrap sample of `edge_scores`, and give its number and its links.

    Those are a table of senders by receivers, with the summed absolute score of the edges between.
    """
    search, means = mean_scores(scores)
    places, _ = pd.factorize(scores.pair_id)
    pairs = scores.drop_duplicates("pair_id")
    by_pair = np.zeros((len(pairs), len(means)))
    by_pair[places, scores.groupby(list(Edge._fields)).ngroup()] = scores.score
    nodes = pd.Index(search.edges.nodes)

    def links(drawn: np.ndarray) -> pd.DataFrame:
        mean = np.bincount(drawn, minlength=len(pairs)) @ by_pair / len(drawn)
        chosen = search.order(mean, size)
        cells = np.zeros((len(nodes), len(nodes)))
        np.add.at(cells, tuple(search.edges.codes[:2, chosen]), np.abs(mean[chosen]))
        return pd.DataFrame(cells, nodes, nodes, copy=False)

    return ((draw, links(drawn)) for draw, drawn in drawn_rows(pairs))
