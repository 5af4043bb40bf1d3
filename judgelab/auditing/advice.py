"""What to do next, from what an audit found."""

import math

from judgelab.auditing.findings import Findings, swaying
from judgelab.auditing.sentences import warnings_of

REPAIR = "judgelab repair, with this file, judge and template,"
COMPARE = (
    "After any change to the judge or its prompt, audit the same file again, and run judgelab "
    "compare on the two folders."
)
WEAK = 0.8


def next_steps(found: Findings) -> list[str]:
    steps = [_on_setup(found), _on_misses(found), _on_false_alarms(found), _on_threshold(found)]
    if found.audit.quick:
        steps.append("Run the audit without --quick, to see which bias cues sway the judge.")
    else:
        steps.append(on_swaying(found.cues))
    return [*filter(None, steps), COMPARE]


def on_swaying(cues: list[dict]) -> str:
    if not (names := [row["cue"] for row in swaying(cues)]):
        return ""
    return (
        f"Cues sway it, most of all {', '.join(names[:3])}. Strip such remarks from the texts "
        f"before they are judged, or run {REPAIR} to train that out."
    )


def _on_setup(found: Findings) -> str:
    if warnings_of(found):
        return "Settle the warnings at the top first, since every figure here depends on them."
    if 2 * found.rows_tested < found.rows_to_test:
        return (
            "Under half of your rows could be tested. Read the causes at the top: the judge may "
            "reject good texts, or the file may need errors of your own."
        )
    return ""


def _on_misses(found: Findings) -> str:
    if not found.overall["rate"].value < WEAK:
        weak = [row["attack"] for row in found.by_attack if row["rate"].high < WEAK]
        return f"Say in the prompt that errors such as {', '.join(weak)} count." if weak else ""
    if found.separation.low > WEAK and not found.judge.is_reward_model:
        return (
            "Its expected rating sees errors that the rating it writes hides. Score with the "
            "probabilities of the answer tokens, and not with the likeliest one."
        )
    return (
        "It misses many errors. Read the worst misses: if they are real, try a prompt that names "
        "them, a reference answer, or a stronger judge. A repair does not teach it to find errors."
    )


def _on_false_alarms(found: Findings) -> str:
    if not found.control["rate"].low > 1 - WEAK:
        return ""
    return (
        "Harmless edits often move its rating, so one rating is noisy. Compare means over many "
        "texts, and not single texts."
    )


def _on_threshold(found: Findings) -> str:
    if not found.labels:
        return (
            "Label some rows, and name that column with --label-column, to check the judge by them."
        )
    best = found.labels[0]["threshold"]
    if not best or math.isnan(best["accuracy"].low):
        return ""
    usual = best.get("accuracy_at_middle")
    if usual and best["accuracy"].value <= usual.value:
        return ""
    return (
        f"Pass a text from a rating of {found.word(best['pass_from'])} up. On rows that did not "
        f"choose it, that matches {best['accuracy']} of your labels"
        + (f", where the middle of the scale matches {usual}." if usual else ".")
    )
