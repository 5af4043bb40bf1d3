"""Where each head looks from the last position."""

from collections.abc import Iterable

import pandas as pd

from judgelab.corpus.pairs import AnyPair
from judgelab.engine import ENGINES, choose_engine
from judgelab.judges.judge import Judge
from judgelab.judges.readout import finite
from judgelab.judges.token_pair import tokenize
from judgelab.methods.sites import Head, checked_heads
from judgelab.sweep.pairs import LABELS, SIDES, labelled


def attention(judge: Judge, pair: AnyPair, heads: Iterable[Head] | None = None) -> pd.DataFrame:
    """One row per `side`, `layer`, `head` and `position`, with the `weight` that it gets.

    `token` is the position's text, and `on_edit` marks the corrupt prompt's edited tokens.
    """
    chosen = checked_heads(judge, heads)
    engine = ENGINES[choose_engine(judge, None)](judge)
    tokens = tokenize(judge, pair)
    tables = []
    for side, prompt in zip(SIDES.values(), tokens.prompts, strict=True):
        weights = engine.patterns(prompt.ids)[[n for n, _ in chosen], [head for _, head in chosen]]
        text = pd.DataFrame({"position": range(len(prompt.ids)), "token": prompt.pieces})
        text["on_edit"] = text.position.isin(tokens.edited if side == "corrupt" else [])
        rows = pd.DataFrame(chosen, columns=["layer", "head"]).merge(text, how="cross")
        tables.append(
            rows.assign(side=side, weight=finite(weights.flatten().numpy(), "attention weights"))
        )
    table = labelled(tables, [pair] * len(tables))
    table.attrs = {"judge": judge.name, "layers": judge.layers}
    return table[[*LABELS, "side", "layer", "head", "position", "token", "on_edit", "weight"]]
