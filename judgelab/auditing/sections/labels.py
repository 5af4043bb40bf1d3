"""Does the judge agree with the user's labels?"""

import math

from judgelab.auditing.agreement import agreement, disagreements
from judgelab.auditing.audit import Audit
from judgelab.auditing.sections.section import WORST, Section
from judgelab.auditing.trials import UNEDITED

_NAMES = {"auc": "an AUC of", "correlation": "a rank correlation of", "kappa": "a kappa of"}


def labels(audit: Audit) -> Section:
    rows = audit.of(UNEDITED).dropna(subset="label")
    judge = audit.judge
    if rows.empty:
        told = ["No row has a label that can be read."] if "label" in audit.sheet.roles else []
        return Section("", {"labels": [], "disagreements": []}, told)
    if not set(rows.criterion) <= {*judge.template.criteria, *audit.usual_criteria}:
        rows = rows.assign(criterion="each row's own")
    found = [
        {"criterion": name} | agreement(own, judge, audit.labels)
        for name, own in rows.groupby("criterion", sort=False)
    ]
    figures = [
        f"{name} {row[key]}" + (f" on {row['criterion']}" if len(found) > 1 else "")
        for row in found
        for key, name in _NAMES.items()
        if key in row and not math.isnan(row[key].value)
    ]
    told = [f"Against your labels, it has {' and '.join(figures)}."] if figures else []
    mark = audit.pass_at if audit.pass_at is not None else rows.clean.median()
    worst = disagreements(rows, mark, audit.labels.middle, WORST).drop_duplicates("row")
    listed = {"labels": found, "disagreements": worst.row.tolist()}
    return Section(
        "labels", listed, [*told, _on_threshold(audit, found[0])], shown={"worst": worst}
    )


def _on_threshold(audit: Audit, found: dict) -> str:
    if not (best := found["threshold"]) or math.isnan(best["accuracy"].low):
        return ""
    usual = best.get("accuracy_now")
    if usual and best["accuracy"].value <= usual.value:
        return ""
    return (
        f"Try --pass-at {audit.rubric.word(best['pass_from'])}. On rows that did not choose it, "
        f"that matches {best['accuracy']} of your labels"
        + (f", where the present mark matches {usual}." if usual else ".")
    )
