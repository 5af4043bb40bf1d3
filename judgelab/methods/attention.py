"""Where each head looks from the last position."""

from collections.abc import Iterable

import pandas as pd

from judgelab.corpus.pairs import Pair
from judgelab.engine import ENGINES, choose_engine
from judgelab.judges.judge import Judge
from judgelab.judges.readout import finite
from judgelab.methods.ablation import Head, checked_heads
from judgelab.methods.alignment import anchors
from judgelab.sweep.driver import LABELS, labelled


def attention(judge: Judge, pair: Pair, heads: Iterable[Head] | None = None) -> pd.DataFrame:
    """One row per `side`, `layer`, `head` and `position`, with the `weight` that it gets.

    `token` is the position's text, and `on_edit` marks the corrupt prompt's edited tokens.
    """
    chosen, engine = checked_heads(judge, heads), ENGINES[choose_engine(judge, None)](judge)
    prompts = dict(zip(("clean", "corrupt"), judge.prompts(pair), strict=True))
    edited, tables = anchors(pair, *prompts.values()), []
    for side, prompt in prompts.items():
        weights = engine.patterns(prompt.ids)[[n for n, _ in chosen], [head for _, head in chosen]]
        text = pd.DataFrame({"position": range(len(prompt.ids)), "token": prompt.pieces})
        text["on_edit"] = text.position.isin(edited if side == "corrupt" else [])
        rows = pd.DataFrame(chosen, columns=["layer", "head"]).merge(text, how="cross")
        tables.append(
            rows.assign(side=side, weight=finite(weights.flatten().numpy(), "attention weights"))
        )
    table = labelled(tables, [pair] * len(tables))
    table.attrs = {"judge": judge.name, "layers": judge.layers}
    return table[[*LABELS, "side", "layer", "head", "position", "token", "on_edit", "weight"]]
