"""The logit lens: read each layer's output at the last position as if it were the last layer's.

    prob = softmax(unembed(final_norm(stream)))[token], over the whole vocabulary

Layer -1 is the embedding, and the top layer's row is the model's own output. Where 10 is two
tokens, every layer shares its "1" between 1 and 10 as the output does.
"""

from collections.abc import Iterable
from functools import partial

import pandas as pd
import torch

from judgelab.corpus.pairs import PromptPair
from judgelab.engine.answers import Answers
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Metric, finite
from judgelab.judges.token_pair import TokenPair, reader_for
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, SIDES, Method, SomePairs, as_list, sweep


def _compute(runner: Runner, pair: TokenPair, tokens: list[int] | None) -> pd.DataFrame:
    """With no `tokens`, it reads the pair's answers together, and its foils together."""
    before, after, contrast = runner.read_pair(pair)
    logits = runner.engine.decode(torch.stack([before.stream[:, -1], after.stream[:, -1]]))
    finals = torch.stack([before.logits, after.logits])[:, None]
    logits = Answers(runner.judge).split_like(logits, finals)
    if (logits[1, -1] - after.logits).norm() > 0.02 * after.logits.norm():
        raise JudgelabError(
            f"The lens cannot read {runner.judge.name}: its output is more than a norm and an "
            "unembedding of its last block. Use score and trace, which do not depend on that."
        )
    prob = finite(logits.softmax(-1)[..., tokens or pair.readout.answers].cpu(), "lens logits")
    if tokens is None:
        prob = torch.stack([part.sum(-1) for part in prob.tensor_split([pair.right], -1)], -1)
    index = pd.MultiIndex.from_product(
        [range(2), range(-1, prob.shape[1] - 1), range(prob.shape[2])],
        names=["side", "layer", "token"],
    )
    return index.to_frame(index=False).assign(prob=prob.flatten().numpy(), **contrast.baseline())


def _token_ids(judge: Judge, names: list[str | int]) -> list[int]:
    ratings = dict(zip(judge.ratings, judge.rating_ids, strict=True))
    found = {n: judge.prompter.word_id(n) if isinstance(n, str) else ratings.get(n) for n in names}
    ids = [token for token in found.values() if token is not None]
    if not ids or len(ids) < len(names):
        split = [word for word, token in found.items() if token is None]
        raise JudgelabError(
            f"The lens reads single tokens, and for {judge.name} these are not: {split}. "
            "Choose other words, each with its leading space."
        )
    return ids


def lens(
    judge: Judge,
    pairs: SomePairs,
    *,
    tokens: Iterable[str | int] | None = None,
    metric: Metric = None,
    min_gap: float = 0.05,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, `side`, `layer` and `rating`, with that rating token's `prob`.

    For a `PromptPair`, `rating` is "answer" or "foil". With `tokens`, it holds those words. Each
    must be one token, and a word in running text starts with its space: " good". A number among
    them is that rating. `metric` and `min_gap` choose the pairs.
    """
    if judge.is_reward_model:
        raise JudgelabError(f"{judge.name} has no tokens for a lens to read. Use trace or states.")
    pairs = as_list(pairs)
    names: list = judge.ratings
    if tokens is not None:
        names = [tokens] if isinstance(tokens, str) else list(dict.fromkeys(tokens))
    if tokens is None and pairs and isinstance(pairs[0], PromptPair):
        names = ["answer", "foil"]
        ids = None
    else:
        ids = _token_ids(reader_for(judge, pairs), names)
    columns = ["side", "layer", "token", "prob"]
    method = Method("lens", {"version": 1, "ids": ids}, columns, partial(_compute, tokens=ids))
    rows = sweep(method, judge, pairs, metric, min_gap, engine, progress)
    return rows[LABELS].assign(
        side=rows.side.map(SIDES).astype(str),
        layer=rows.layer.astype(int),
        rating=rows.token.map(dict(enumerate(names))),
        prob=rows.prob.astype(float),
    )
