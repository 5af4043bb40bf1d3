"""An audit's findings as one web page that needs no other file, and as JSON."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import pandas as pd
from markupsafe import Markup

from judgelab import plot
from judgelab.auditing.advice import next_steps
from judgelab.auditing.diagnosis import caution
from judgelab.auditing.findings import Findings
from judgelab.auditing.pages import plain_json, render
from judgelab.auditing.pairwise_findings import PairwiseFindings
from judgelab.auditing.records import kind_of
from judgelab.auditing.sentences import LOW_MASS, sentences, warnings_of
from judgelab.corpus.edits import find_edits
from judgelab.plots.chart import Chart
from judgelab.plots.text import marked
from judgelab.study.prose import account

FORMAT = 1
AnyFindings = Findings | PairwiseFindings


def detection_chart(found: Findings) -> Chart:
    rows = [(row["attack"], "error", row["rate"]) for row in found.by_attack]
    rows += [("all errors", "error", found.overall["rate"])]
    rows += [("harmless edits", "control", found.control["rate"])]
    title, label = f"Detection ({found.judge.name})", "the rating drops (for the control: moves)"
    chart = plot.intervals(_table(rows), "row", "kind", title, label)
    chart.axes[0].set_xlim(-0.02, 1.02)
    return chart


def cue_chart(found: AnyFindings, label: str = "change in the expected rating") -> Chart:
    kinds = {-1: "negative cue", 1: "positive cue", 0: "neutral note"}
    rows = [(r["cue"].rstrip("+-"), kinds[r["polarity"]], r["change"]) for r in found.cues]
    title = f"Bias cues ({found.judge.name})"
    return plot.intervals(_table(rows), "row", "kind", title, label, {"no change": 0}, "g")


def stage_charts(found: Findings) -> dict[str, Chart]:
    maps = found.audit.stage_maps
    window = plot.heatmap(maps["window"], title="Effect of one patch, from the edited token on")
    return {"window": window, "last": plot.effects_by_layer(maps["last"])}


def _table(rows: list[tuple]) -> pd.DataFrame:
    cells = [(name, kind, figure.value, figure.low, figure.high) for name, kind, figure in rows]
    return pd.DataFrame(cells, columns=["row", "kind", "mean", "low", "high"])


def _sides(clean: str, corrupt: str) -> tuple[Markup, Markup]:
    edits = find_edits(clean, corrupt)
    spans = [edit.clean for edit in edits], [edit.corrupt for edit in edits]
    return Markup(marked(clean, spans[0])), Markup(marked(corrupt, spans[1]))


def told(found: AnyFindings) -> tuple[list[str], list[str], list[str]]:
    """Its sentences, its warnings, and what to do next."""
    if isinstance(found, PairwiseFindings):
        return found.sentences(), found.warnings(), found.next_steps()
    return sentences(found), warnings_of(found), next_steps(found)


def as_page(found: AnyFindings) -> str:
    helpers = [detection_chart, cue_chart, stage_charts, account, _sides, caution]
    audit, (lead, warnings, steps) = found.audit, told(found)
    return render(
        "pairwise" if isinstance(found, PairwiseFindings) else "audit",
        title=f"Audit of {found.judge.name} on {audit.sheet.name}",
        lead=lead,
        warnings=warnings,
        scope=audit.scope,
        steps=steps,
        found=found,
        audit=audit,
        low_mass=LOW_MASS,
        plot=plot,
        **{helper.__name__.strip("_"): helper for helper in helpers},
    )


def as_json(found: AnyFindings) -> dict[str, Any]:
    audit, judge, (lead, warnings, steps) = found.audit, found.judge, told(found)
    record = {
        "format": FORMAT,
        "judgelab": version("judgelab"),
        "kind": kind_of(judge),
        "file": audit.sheet.name,
        "columns": audit.sheet.roles,
        "columns_not_used": audit.unused_columns,
        "judge": judge.name,
        "device": judge.runs_on,
        "weights": judge.fingerprint(),
        "template": asdict(judge.template) | {"rationale": audit.rubric.rationale},
        "rows": len(audit.entries),
        "bad_rows": found.problems,
        "sentences": lead,
        "warnings": warnings,
        "next_steps": steps,
    }
    if not isinstance(found, PairwiseFindings):
        return plain_json(record | _figures(found))
    record |= {"always_says": found.constant, **found.figures, "attacks": found.by_attack}
    return plain_json(record if audit.quick else record | {"cues": found.cues})


def _figures(found: Findings) -> dict[str, Any]:
    audit = found.audit
    record = {
        "rows_tested": found.rows_tested,
        "rows_not_tested": {why: [e.number for e in rows] for why, rows in found.untested.items()},
        "rows_at_lowest": found.at_lowest,
        "detection": found.overall,
        "attacks": found.by_attack,
        "harmless": found.control,
        "auc": found.separation,
        "rounding": found.rounding,
        "labels": found.labels,
        "disagreements": [row["row"] for row in found.disagreements],
    }
    if not audit.quick:
        record |= {"formats": found.formats, "cues": found.cues, "diagnoses": found.diagnoses}
        record["stage_maps"] = {
            at: rows.groupby(["component", "offset", "layer"], as_index=False)
            .effect.mean()
            .to_dict("records")
            for at, rows in audit.stage_maps.items()
        }
    return record
