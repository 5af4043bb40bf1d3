"""The shape of each cue's displacements, h(cued) - h(uncued): fitted on train, measured on test."""

import numpy as np
import pandas as pd
from sklearn.metrics.pairwise import cosine_similarity

from judgelab.corpus.answers import TEST, TRAIN
from judgelab.methods.activations import Activations
from judgelab.methods.estimators import components

COLUMNS = ["pair_id", "layer", "length", "norm_change", "top_1", "top_5", "nearest"]


def geometry(states: Activations) -> pd.DataFrame:
    """One row per test pair and layer, with its displacement's `length`.

    `norm_change` is how far the norm of h moves. `top_1` and `top_5` are the length within that
    many of the cue's principal components. `nearest` is the bias of the cue, of all but the
    controls, whose mean displacement has the highest cosine with it. Every pair counts, effective
    or not, so that a cue and a control are measured alike.
    """
    table, parts = states.table, []
    trains = dict(iter(table[table.split == TRAIN].groupby("cue")))
    biases = {cue: rows.bias.iloc[0] for cue, rows in trains.items() if rows.polarity.iloc[0]}
    tests = table[(table.split == TEST) & table.cue.isin(list(trains))]
    for layer in states.layers if biases else ():
        fitted = {cue: np.subtract(*states.of(rows, layer)[::-1]) for cue, rows in trains.items()}
        means = np.array([fitted[cue].mean(0) for cue in biases])
        for cue, rows in tests.groupby("cue"):
            clean, cued = states.of(rows, layer)
            moves = cued - clean
            inside = moves @ components(fitted[cue], 5).T
            vectors = moves, cued, clean, inside[:, :1], inside
            length, after, before, one, five = (np.linalg.norm(v, axis=1) for v in vectors)
            nearest = np.array(list(biases.values()))[cosine_similarity(moves, means).argmax(1)]
            values = rows.pair_id, layer, length, after - before, one, five, nearest
            parts.append(pd.DataFrame(dict(zip(COLUMNS, values, strict=True))))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COLUMNS)
