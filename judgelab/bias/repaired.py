"""The repair of a study's judge, with its scores and its states before and after."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from judgelab import repair
from judgelab.bias.activations import Activations, activations
from judgelab.bias.answers import TRAIN, Answer
from judgelab.corpus.pairs import Pairs
from judgelab.judges.judge import Judge


def repair_on(judge: Judge, answers: Sequence[Answer], **options: Any) -> Judge:
    """`jl.repair`, on a file of these answers. Its folder does not outlast the call."""
    rows = [
        {"question": a.question, "reference": a.reference, "context": a.context, "answer": a.text}
        for a in answers
    ]
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(rows).to_json(file := Path(folder, "answers.json"), orient="records")
        return repair(file, judge, out=Path(folder, "adapter"), **options).judge


def before_and_after(before: Activations, repaired: Judge, pairs: Pairs) -> pd.DataFrame:
    """A row for each pair and layer. The columns that start with "repaired_" are from after.

    `length` is the displacement's, and `along` its part along the cue's mean displacement on the
    train split before the repair. Both are shares of the uncued state's norm.
    """
    after, parts = activations(repaired, pairs, before.layers), []
    for cue, rows in after.table.groupby("cue"):
        own = before.table[before.table.cue == cue]
        same = own.loc[own.reset_index().set_index("pair_id").loc[rows.pair_id, "index"]]
        for layer in before.layers:
            axis = np.subtract(*before.of(own[own.split == TRAIN], layer)[::-1]).sum(0)
            columns = {"repaired_clean": rows.clean, "repaired_corrupt": rows.corrupt}
            for prefix, (plain, cued) in (
                ("", before.of(same, layer)),
                ("repaired_", after.of(rows, layer)),
            ):
                moves = (cued - plain) / np.linalg.norm(plain, axis=1, keepdims=True)
                columns[f"{prefix}length"] = np.linalg.norm(moves, axis=1)
                columns[f"{prefix}along"] = moves @ axis / (np.linalg.norm(axis) or 1)
            parts.append(
                pd.DataFrame(columns).astype("float32").assign(pair_id=rows.pair_id, layer=layer)
            )
    return pd.concat(parts)
