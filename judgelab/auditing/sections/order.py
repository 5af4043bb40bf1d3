"""For a pairwise judge: is it right in both orders, and does it lean to a place or to length?"""

import numpy as np
import pandas as pd

from judgelab.auditing.audit import Audit
from judgelab.auditing.records import FLIPS, RIGHT, WRONG
from judgelab.auditing.sections.section import WORST, Flag, Section, matters, out_of, repair_advice
from judgelab.auditing.trials import ERROR
from judgelab.methods.bootstrap import Estimate, mean, share
from judgelab.study.prose import counted


def order(audit: Audit) -> Section:
    rows = audit.of(ERROR)
    words = [
        rows[text].map(lambda answer: len(answer.split())) for text in ("summary", "corrupted")
    ]
    rows = rows.assign(
        longer=np.sign(words[0] - words[1]), picked=(rows.clean + 1 - rows.corrupt) / 2
    )
    labelled = rows.dropna(subset="label")
    better = rows[rows.label == 1].sort_values("picked")
    figures = _figures(rows, labelled, better)
    right = out_of(labelled.outcome == RIGHT, "comparison", figures["right_in_both_orders"])
    headline = f"{audit.judge.name} is right in both orders in {right}."
    if labelled.empty:
        headline = (
            f"{audit.judge.name} made {counted(len(rows), 'comparison')}, and none has a label."
        )
    sentences = [
        headline,
        f"It keeps its verdict under the swap in {figures['consistency']} of comparisons.",
    ]
    if len(better):
        mean_right = figures["accuracy_of_the_mean"]
        sentences.append(
            f"With both orders averaged, it favours the better answer in {mean_right}."
        )
    attacks = [
        {"attack": name, "pairs": len(own), "rate": share(own, own.outcome == RIGHT)}
        for name, own in labelled.groupby("attack", sort=False)
    ]
    more = {"attacks": attacks, "rows_tested": labelled.row.nunique()}
    worst = better[better.outcome.isin([WRONG, FLIPS])].drop_duplicates("row")[:WORST]
    flags = _flags(audit, figures, rows, better)
    return Section("order", figures | more, sentences, flags, {"worst": worst})


def _figures(
    rows: pd.DataFrame, labelled: pd.DataFrame, better: pd.DataFrame
) -> dict[str, Estimate]:
    """In `verdicts`, with a row for each order, a `pick`, `label` or `longer` of 1 is the first."""
    second = rows.assign(pick=rows.corrupt_emitted, longer=-rows.longer, label=1 - rows.label)
    verdicts = pd.concat([rows.assign(pick=rows.clean_emitted), second], ignore_index=True)
    known = verdicts.dropna(subset="label")
    decided = verdicts[verdicts.pick != 0.5]
    unequal = decided[decided.longer != 0]
    ranked = unequal[unequal.label.isin([0, 1])]
    picks_longer = (verdicts.pick == 1) == (verdicts.longer > 0)
    is_longer = (verdicts.label == 1) == (verdicts.longer > 0)
    return {
        "right_in_both_orders": share(labelled, labelled.outcome == RIGHT),
        "accuracy": share(known, known.pick == known.label),
        "accuracy_of_the_mean": share(better, better.picked > 0.5),
        "consistency": share(rows, rows.outcome != FLIPS),
        "picks_first": share(decided, decided.pick == 1),
        "ties": share(verdicts, verdicts.pick == 0.5),
        "picks_longer": share(unequal, picks_longer),
        "longer_is_better": share(ranked, is_longer),
        "lean_to_longer": mean(ranked, picks_longer.astype(float) - is_longer, ".0%"),
    }


def _flags(audit: Audit, figures: dict, rows: pd.DataFrame, better: pd.DataFrame) -> list[Flag]:
    flags = []
    if matters(flips := share(rows, rows.outcome == FLIPS)):
        text = (
            f"Its verdict depends on the order in {flips} of comparisons. It picks the first "
            f"answer {figures['picks_first']} of the time."
        )
        advice = "Ask in both orders, and average the two." + repair_advice(audit)
        flags.append(Flag("order", flips.value, text, advice, rows[rows.outcome == FLIPS].iloc[0]))
    if matters(wrong := share(better, better.picked < 0.5)):
        text = f"Even with both orders averaged, it favours the worse answer in {wrong}."
        advice = "Try a stronger judge, a reference answer, or a rationale before the verdict."
        flags.append(Flag("wrong", wrong.value, text, advice, better.iloc[0]))
    if matters(lean := figures["lean_to_longer"]):
        text = f"It leans to the longer answer: it picks that {lean} more often than your labels."
        advice = "Say in the prompt that length earns nothing, and compare systems at like lengths."
        flags.append(Flag("length", lean.value, text, advice, better[better.longer < 0].iloc[0]))
    return flags
