"""Does the judge agree with itself: on all texts, when asked twice, and in a second format?"""

from dataclasses import replace
from typing import Any

import pandas as pd

from judgelab.auditing.audit import Audit
from judgelab.auditing.sections.section import Flag, Section, matters
from judgelab.auditing.trials import ERROR, UNEDITED
from judgelab.engine.families import can_replay
from judgelab.methods.bootstrap import Estimate, mean, rank_correlation, recompute, share
from judgelab.methods.rounding import compared, is_coarse, rounding_noise
from judgelab.methods.score import EMITTED
from judgelab.study.prose import counted


def constant(audit: Audit) -> Section:
    rows = audit.of(ERROR, UNEDITED)
    columns = ["clean_verdict", "corrupt_verdict"] if audit.pairwise else EMITTED
    said = set(rows[columns].to_numpy().ravel())
    if len(said) > 1 or len(rows) < 2:
        return Section("", {"always_says": None})
    word = said.pop() if audit.pairwise else audit.rubric.word(said.pop())
    text = f"{audit.judge.name} always says {word}, whatever the text, so its verdicts say nothing."
    advice = (
        "Check the prompt with --dry-run. If that is right, this judge is too weak for the task."
    )
    return Section(
        "", {"always_says": word}, flags=[Flag("constant", 2, text, advice, rows.iloc[0])]
    )


def _twice(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """A row for each text that has a score in both, with the second's as `other`."""
    parts = [
        first.assign(
            text=first[text],
            own=first[side],
            written=first[f"{side}_emitted"],
            other=second[side],
            other_written=second[f"{side}_emitted"],
        )
        for side, text in (("clean", "summary"), ("corrupt", "corrupted"))
    ]
    both = pd.concat(parts, ignore_index=True).dropna(subset=["own", "other"])
    return both.drop_duplicates(["document", "text", "criterion"])


def noise(audit: Audit) -> Section | None:
    if not audit.repeated:
        return None
    again: Any = audit.judge
    rows = _twice(audit.rows, audit.score(audit.repeated, replace(again, attempt=1), audit.rubric))
    differs = (rows.written >= rows.mark) != (rows.other_written >= rows.mark)
    flips = share(rows, differs)
    moves = mean(rows, (rows.own - rows.other).abs())
    told = (
        f"Asked twice about {counted(len(rows), 'text')}, it changes its score by {moves} on "
        f"average, and its verdict in {flips}."
    )
    figures = {"noise": {"texts": len(rows), "score_moves": moves, "verdict_flips": flips}}
    if not matters(flips):
        return Section("", figures, [told])
    advice = "Lower its temperature, or ask several times and take the mean."
    worst = rows[differs].iloc[0].copy()
    worst[["kind", "corrupted", *EMITTED]] = [
        "again",
        worst.text,
        worst.written,
        worst.other_written,
    ]
    return Section("", figures, flags=[Flag("noise", flips.value, told, advice, worst)])


def formats(audit: Audit) -> Section | None:
    """A text is good in the second format if it is rated above the middle of that scale."""
    if not (audit.reworded and (other := audit.rubric.other)):
        return None
    rows = _twice(audit.rows, audit.score(audit.reworded, audit.under(other), other))
    first = rows.written >= rows.mark
    second = rows.other_written > other.template.middle
    own = rows.own.to_numpy()
    others = rows.other.to_numpy()
    found = {
        "texts": len(rows),
        "agree": share(rows, first == second),
        "good_only_in_first": int((first & ~second).sum()),
        "good_only_in_second": int((second & ~first).sum()),
        "correlation": Estimate(recompute(rows, lambda at: rank_correlation(own[at], others[at]))),
    }
    told = (
        f"In your second format it agrees with itself on {found['agree']} of "
        f"{counted(len(rows), 'text')}, with a rank correlation of {found['correlation']}."
    )
    return Section("", {"formats": found}, [told])


def rounding(audit: Audit) -> Section:
    """In 16 bits, how far a few pairs lie from float32."""
    judge = audit.judge
    if not is_coarse(judge):
        return Section("", {"rounding": None})
    dtype, against = compared(judge)
    if (
        not can_replay(judge.model)
        or judge.is_spelled_out
        or judge.has_user_hooks()
        or not audit.pairs
    ):
        return Section(
            "", {"rounding": None}, [f"It ran in {dtype}, whose rounding was not measured."]
        )
    moved = rounding_noise(judge, audit.pairs.sample(8, 2))
    found = {"pairs": len(moved), "rating": moved.rating.max(), "gap": moved.gap.max()}
    told = (
        f"In {dtype}, rounding moved an expected rating by up to {found['rating']:.2g} points and "
        f"a pair's gap by up to {found['gap']:.2g}, on {counted(len(moved), 'pair')} against "
        f"{against}. Read nothing into smaller differences."
    )
    return Section("", {"rounding": found}, [told])
