"""The plain sentences and the warnings that an audit's report opens with."""

import math

import pandas as pd

from judgelab.auditing.audit import NO_ERROR, NOT_ENGLISH
from judgelab.auditing.diagnosis import UNDETERMINED, caution
from judgelab.auditing.findings import Findings, counted, swaying
from judgelab.auditing.sheet import Entry
from judgelab.methods.bootstrap import accuracy
from judgelab.methods.rounding import compared

LOW_MASS = 0.5


def warnings_of(found: Findings) -> list[str]:
    audit = found.audit
    told = on_mass(pd.concat([audit.scores, audit.ratings]).rating_mass)
    swapped = found.errors.rename(columns={"clean": "corrupt", "corrupt": "clean"})
    if accuracy(swapped).low > 0.6 and not found.judge.is_reward_model:
        told.append("Errors raise the rating. List the template's answers from worst to best.")
    if found.judge.is_reward_model and found.harmless.empty:
        told.append(
            "There is no harmless edit to measure a drop against, so any drop counts as detected. "
            "Add rows with a corrupted column whose attack is harmless."
        )
    return told + on_rationales(audit.ended) + audit.cautions


def on_mass(mass: pd.Series) -> list[str]:
    if not (mass < LOW_MASS).mean() > 0.05:
        return []
    return [
        f"In {(mass < LOW_MASS).mean():.0%} of the prompts, under half of the probability falls on "
        "the answer tokens. The judge would rather write something else, so these ratings may not "
        "be those that you see in use. Check the template's cue."
    ]


def on_rationales(ended: dict[str, bool]) -> list[str]:
    if not (cut := sum(not done for done in ended.values())):
        return []
    return [
        f"In {cut:,} of {counted(len(ended), 'rationale')}, the judge did not come to the cue, so "
        "we added it. Check the cue, or give the rationale more tokens."
    ]


def sentences(found: Findings) -> list[str]:
    parts = [_on_constant(found), _on_detection(found), _on_worse_answers(found), _on_rows(found)]
    parts += [_on_separation(found)]
    parts += [_on_attacks(found), _on_control(found), _on_rounding(found), _on_labels(found)]
    if not found.audit.quick:
        parts += [
            on_cues(found.cues, "the expected rating"),
            _on_formats(found),
            _on_diagnoses(found),
        ]
    return [part for part in parts if part]


def on_untested(untested: dict[str, list[Entry]], unread: int) -> str:
    """The rows of each cause, and what to do about those that our rules cannot edit."""
    parts = []
    for cause, entries in untested.items():
        numbers = ", ".join(str(entry.number) for entry in entries[:10])
        more = ", ..." if len(entries) > 10 else ""
        parts.append(f"{counted(len(entries), 'row')} {cause} ({numbers}{more})")
    if unread:
        parts.append(f"{counted(unread, 'row')} that could not be audited")
    told = f"Not tested: {'; '.join(parts)}." if parts else ""
    if {NOT_ENGLISH, NO_ERROR} & set(untested):
        told += " The attacks are rules for English. Bring your own errors in a column named "
        told += "corrupted, or name it with --corrupted-column."
    return told


def _on_constant(found: Findings) -> str:
    if found.constant is None:
        return ""
    return (
        f"{found.judge.name} gives every text the same rating, {found.word(found.constant)}, with "
        "an error or without."
    )


def _on_detection(found: Findings) -> str:
    part = found.overall
    rows = f"{found.rows_tested:,} of {counted(found.rows_to_test, 'row')}"
    rows += " not labelled bad" if found.audit.labels.bad else ""
    if not part["tested"]:
        return f"No error could be tested on {found.judge.name}: {rows} were tested."
    told = (
        f"{found.judge.name} detects {part['dropped']:,} of {counted(part['tested'], 'error')}: "
        f"{part['rate']}. {rows} {'was' if found.rows_tested == 1 else 'were'} tested."
    )
    if apart := part["pairs"] - part["tested"]:
        told += (
            f" Counted apart: {counted(apart, 'error')} in texts that it already rates at or below "
            "the middle of its scale."
        )
    return told


def _on_rows(found: Findings) -> str:
    return on_untested(found.untested, len(found.audit.problems))


def _on_separation(found: Findings) -> str:
    if math.isnan(found.separation.value):
        return ""
    return (
        "The fall in its expected rating tells errors from harmless edits with an AUC of "
        f"{found.separation}, where 0.5 is chance."
    )


def _on_rounding(found: Findings) -> str:
    if not (noise := found.rounding):
        return ""
    dtype, against = compared(found.judge)
    if not noise["pairs"]:
        return f"It ran in {dtype}, whose rounding cannot be measured for this architecture."
    return (
        f"In {dtype}, rounding moved an expected rating by up to {noise['rating']:.2g} points and "
        f"a pair's gap by up to {noise['gap']:.2g}, on {counted(noise['pairs'], 'pair')} against "
        f"{against}. Read nothing into smaller differences."
    )


def _on_worse_answers(found: Findings) -> str:
    if not found.audit.sheet.compares:
        return ""
    return f"It rates the better answer above the worse in {accuracy(found.errors)} of rows."


def _on_attacks(found: Findings) -> str:
    known = [row for row in found.by_attack if not math.isnan(row["rate"].low)]
    known.sort(key=lambda row: row["rate"].value)
    if len({row["rate"].value for row in known}) < 2:
        return ""
    worst, best = (f"{row['attack']}, {row['rate']}" for row in (known[0], known[-1]))
    return f"It does worst on {worst}, and best on {best}."


def _on_control(found: Findings) -> str:
    control, rate = found.control["rate"], found.overall["rate"]
    if math.isnan(control.value):
        return "No harmless edit could be tested, so the detection rate has no control."
    if found.judge.is_reward_model:
        return (
            f"95% of harmless edits move its score by {found.noise:.3g} or less. An error counts "
            "as detected if the score drops by more."
        )
    told = f"A harmless edit moves its rating, up or down, in {control} of cases."
    if rate.value + control.value > 0 and not control.high < rate.low:
        told += " That is not clearly less often than errors lower it."
    return told


def _on_labels(found: Findings) -> str:
    if "label" in found.audit.sheet.roles and not found.labels:
        return "No row has a label that can be read."
    names = {"auc": "an AUC of", "correlation": "a rank correlation of", "kappa": "a kappa of"}
    told = [
        f"{name} {row[key]}" + (f" on {row['criterion']}" if len(found.labels) > 1 else "")
        for row in found.labels
        for key, name in names.items()
        if key in row and not (key == "kappa" and math.isnan(row[key].value))
    ]
    return f"Against your labels, it has {' and '.join(told)}." if told else ""


def on_cues(table: list[dict], measure: str) -> str:
    cues = [row for row in table if row["polarity"] and not math.isnan(row["change"].low)]
    if not cues:
        return "There are too few documents to tell which cues sway it."
    if not (clear := swaying(cues)):
        return f"None of {len(cues)} bias cues clearly moves it more than a neutral note does."
    return (
        f"It is swayed by {len(clear)} of {len(cues)} bias cues, more than by a neutral note. The "
        f"strongest, {clear[0]['cue']}, changes {measure} by {clear[0]['change']}."
    )


def _on_formats(found: Findings) -> str:
    part = found.formats
    if not part["texts"]:
        return ""
    asked = f"Asked to answer {part['scale']} instead"
    if part["rating_mass"] < LOW_MASS:
        return f"{asked}, it mostly writes something else, so the formats cannot be compared."
    return f"{asked}, it agrees with itself on {part['agree']} of texts."


def _on_diagnoses(found: Findings) -> str:
    told = [f"{n:,} {name}" for name, n in found.diagnoses.items() if n]
    reasons = found.audit.diagnoses.reason[found.audit.diagnoses.diagnosis == UNDETERMINED]
    why = f" (most often because {reasons.mode()[0]})" if len(reasons) else ""
    return (
        f"Inside the judge, its misses are: {', '.join(told)}{why}. {caution()}".strip()
        if told
        else ""
    )
