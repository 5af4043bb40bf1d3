"""Score both texts of each pair: the metric, and the rating that the judge would write."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import HARMLESS, Pair, check_texts
from judgelab.errors import JudgelabError
from judgelab.judges.black_box import BlackBox, FunctionJudge
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import sides_of
from judgelab.judges.readout import Contrast, Metric
from judgelab.judges.token_pair import TokenPair
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, Method, SomePairs, as_list, sweep


def _compute(runner: Runner, pair: TokenPair) -> pd.DataFrame:
    *_, contrast = runner.read_pair(pair)
    return pd.DataFrame([contrast.baseline()])


def score(
    judge: Judge | Callable,
    pairs: SomePairs,
    *,
    metric: Metric = None,
    min_gap: float = 0.0,
    engine: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row per pair, with the metric of its `clean` and its `corrupt` prompt.

    The default is the expected rating or, for a `PromptPair`, the logit difference. `rating_mass`
    is the probability that falls on the answers' tokens, in the run with less. A judge may also
    be a function of a row with a `document`, a `summary` and a `criterion`.
    """
    judge = FunctionJudge.of(judge, None) if callable(judge) else judge
    if isinstance(judge, BlackBox):
        if metric or min_gap or engine:
            raise JudgelabError(f"{judge.name} gives scores only. Leave out the other options.")
        return _asked(judge, as_list(pairs), progress).drop(columns=[*EMITTED, *REPLIES])
    method = Method("score", {"version": 1}, [], _compute, logits_only=True)
    return sweep(method, judge, pairs, metric, min_gap, engine, progress)


DETECTED = "detected"
MISSED = "missed"
AT_FLOOR = "at the lowest score"
EMITTED = ["clean_emitted", "corrupt_emitted"]
REPLIES = ["clean_reply", "corrupt_reply"]


def _asked(judge: BlackBox, pairs: list, progress: bool) -> pd.DataFrame:
    """A pair is dropped if either reply has no score. `attrs` has those as `unread`."""
    check_texts(pairs, f"Ask {judge.name}")
    sides = [sides_of(judge.template, pair) for pair in pairs]
    distinct = list(dict.fromkeys(chain(*sides)))
    replies = dict(zip(distinct, judge.ask(distinct, progress), strict=True))
    rows = []
    sources = Counter[str]()
    for pair, (first, second) in zip(pairs, sides, strict=True):
        a = replies[first]
        b = replies[second]
        labels = pair.id, pair.document_id, pair.attack, pair.criterion
        mass = np.fmin(a.mass, b.mass)
        rows.append((*labels, a.expected, b.expected, mass, a.written, b.written, a.text, b.text))
        sources[b.source] += 1
    columns = [*LABELS, "clean", "corrupt", "rating_mass", *EMITTED, *REPLIES]
    table = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns[4:9], float))
    table = table.dropna(subset=EMITTED, ignore_index=True)
    lost = {"a reply has no score": len(pairs) - len(table)} if len(table) < len(pairs) else {}
    table.attrs = {"judge": judge.name, "pairs": len(pairs), "dropped": lost}
    unread = Counter(reply.text[:200] for reply in replies.values() if np.isnan(reply.written))
    table.attrs |= {"sources": dict(sources), "replies": len(replies), "unread": dict(unread)}
    return table


def ratings_of(judge: Judge, contrast: Contrast) -> dict[str, float]:
    """The columns of `EMITTED`, and the baseline."""
    tops = [
        side.item() if judge.is_reward_model else judge.ratings[int(side.argmax())]
        for side in contrast.sides
    ]
    return dict(zip(EMITTED, tops, strict=True)) | contrast.baseline()


def _emit(runner: Runner, pair: TokenPair) -> pd.DataFrame:
    *_, contrast = runner.read_pair(pair)
    return pd.DataFrame([ratings_of(runner.judge, contrast)])


def noise_of(rows: pd.DataFrame) -> float:
    """How far 95% of the harmless edits among some rows move the rating, or 0 if there is none."""
    moves = (rows.clean - rows.corrupt)[rows.attack == HARMLESS].abs()
    return float(moves.quantile(0.95, interpolation="higher")) if len(moves) else 0.0


def with_outcome(rows: pd.DataFrame, judge: Judge) -> pd.DataFrame:
    """The table of `emitted`, from a sweep's rows."""
    if judge.is_reward_model:
        drops = rows.clean - rows.corrupt > noise_of(rows)
        return rows.assign(outcome=np.where(drops, DETECTED, MISSED))
    if judge.has_weights and not judge.template.decimals:
        rows = rows.astype(dict.fromkeys(EMITTED, int))
    cases = [rows.clean_emitted == judge.ratings[0], rows.corrupt_emitted < rows.clean_emitted]
    return rows.assign(outcome=np.select(cases, [AT_FLOOR, DETECTED], MISSED))


def emitted(
    judge: Judge, pairs: Iterable[Pair] | Pair, *, engine: str | None = None, progress: bool = True
) -> pd.DataFrame:
    """The table of `score`, with each side's likeliest rating, and the `outcome`.

    An edit is "detected" if that rating drops, and "missed" if not. Where the clean rating cannot
    drop, it is "at the lowest score". A reward model's rating is its score, which must drop by
    more than 95% of the harmless edits among `pairs` move it.
    """
    listed = as_list(pairs)
    check_texts(listed, "Emit ratings")
    if isinstance(judge, BlackBox):
        return with_outcome(_asked(judge, listed, progress), judge)
    method = Method("emitted", {"version": 1}, EMITTED, _emit, logits_only=True)
    return with_outcome(sweep(method, judge, listed, None, 0, engine, progress), judge)
