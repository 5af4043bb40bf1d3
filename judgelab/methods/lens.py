"""The logit lens: read each layer's stream at the last position as if it were the last layer's.

    prob = softmax(unembed(final_norm(stream)))[token], over the whole vocabulary

Layer -1 is the embedding, and the top layer's row is the model's own output. Where 10 is two
tokens, every layer shares its "1" between 1 and 10 as the output does.
"""

from collections.abc import Iterable
from functools import partial

import pandas as pd
import torch

from judgelab.corpus.pairs import Pair
from judgelab.engine.answers import Answers
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, finite
from judgelab.sweep.driver import LABELS, Method, Runner, sweep


def _compute(runner: Runner, pair: Pair, tokens: list[int]) -> pd.DataFrame:
    clean, corrupt = runner.judge.prompts(pair)
    before = runner.read_clean(clean, len(clean.ids) - 1)
    after = runner.engine.read(corrupt.ids, len(corrupt.ids) - 1)
    baseline = Contrast(runner.judge, before.logits, after.logits).baseline()
    logits = runner.engine.decode(torch.stack([before.stream[:, -1], after.stream[:, -1]]))
    finals = torch.stack([before.logits, after.logits])[:, None]
    logits = Answers(runner.judge).split_like(logits, finals)
    if (logits[1, -1] - after.logits).norm() > 0.02 * after.logits.norm():
        raise JudgelabError(
            f"The lens cannot read {runner.judge.name}: its output is more than a norm and an "
            "unembedding of its last block. Use score and trace, which do not depend on that."
        )
    prob = finite(logits.softmax(-1)[..., tokens].cpu(), "lens logits")
    index = pd.MultiIndex.from_product(
        [range(2), range(-1, prob.shape[1] - 1), range(len(tokens))],
        names=["side", "layer", "token"],
    )
    return index.to_frame(index=False).assign(prob=prob.flatten().numpy(), **baseline)


def lens(
    judge: Judge,
    pairs: Iterable[Pair] | Pair,
    *,
    tokens: Iterable[str | int] | None = None,
    metric: str = "expected",
    min_gap: float = 0.05,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side`, `layer` and `rating`, with that rating token's `prob`.

    With `tokens`, the `rating` column holds those words. Each must be one token, and a word in
    running text starts with its space: " good". A number among them is that rating.
    `metric` and `min_gap` choose the pairs.
    """
    names: list = judge.ratings
    ids = judge.rating_ids
    if tokens is not None:
        names = [tokens] if isinstance(tokens, str) else list(dict.fromkeys(tokens))
        ratings = dict(zip(judge.ratings, ids, strict=True))
        found = {
            name: judge.prompter.word_id(name) if isinstance(name, str) else ratings.get(name)
            for name in names
        }
        ids = [token for token in found.values() if token is not None]
        if not ids or len(ids) < len(names):
            split = [word for word, token in found.items() if token is None]
            raise JudgelabError(
                f"The lens reads single tokens, and for {judge.name} these are not: {split}. "
                "Choose other words, each with its leading space."
            )
    columns = ["side", "layer", "token", "prob"]
    method = Method("lens", {"version": 1, "ids": ids}, columns, partial(_compute, tokens=ids))
    rows = sweep(method, judge, pairs, metric, min_gap, engine, progress)
    return rows[LABELS].assign(
        side=rows.side.map({0: "clean", 1: "corrupt"}).astype(str),
        layer=rows.layer.astype(int),
        rating=rows.token.map(dict(enumerate(names))),
        prob=rows.prob.astype(float),
    )
