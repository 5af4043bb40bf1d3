"""An audit's findings as one web page that needs no other file, and as JSON."""

import base64
import math
from dataclasses import asdict, is_dataclass
from importlib.metadata import version
from typing import Any

import pandas as pd
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from judgelab import plot
from judgelab.auditing.diagnosis import caution
from judgelab.auditing.findings import Findings, counted
from judgelab.auditing.sentences import LOW_MASS, sentences, warnings_of
from judgelab.corpus.edits import find_edits
from judgelab.paths import DATA
from judgelab.plots.chart import Chart
from judgelab.plots.text import marked
from judgelab.study.bootstrap import Estimate
from judgelab.study.prose import account

FORMAT = 1


def detection_chart(found: Findings) -> Chart:
    rows = [(row["attack"], "error", row["rate"]) for row in found.by_attack]
    rows += [("all errors", "error", found.overall["rate"])]
    rows += [("harmless edits", "control", found.control["rate"])]
    title, label = f"Detection ({found.judge.name})", "the rating drops (for the control: moves)"
    chart = plot.intervals(_table(rows), "row", "kind", title, label)
    chart.axes[0].set_xlim(-0.02, 1.02)
    return chart


def cue_chart(found: Findings) -> Chart:
    kinds = {-1: "negative cue", 1: "positive cue", 0: "control"}
    rows = [(r["cue"].rstrip("+-"), kinds[r["polarity"]], r["change"]) for r in found.cues]
    title, label = f"Bias cues ({found.judge.name})", "change in the expected rating"
    return plot.intervals(_table(rows), "row", "kind", title, label, {"no change": 0}, "g")


def stage_charts(found: Findings) -> dict[str, Chart]:
    maps = found.audit.stage_maps
    window = plot.heatmap(maps["window"], title="Effect of one patch, from the edited token on")
    return {"window": window, "last": plot.effects_by_layer(maps["last"])}


def _table(rows: list[tuple]) -> pd.DataFrame:
    cells = [(name, kind, figure.value, figure.low, figure.high) for name, kind, figure in rows]
    return pd.DataFrame(cells, columns=["row", "kind", "mean", "low", "high"])


def _picture(chart: Chart) -> str:
    return "data:image/png;base64," + base64.b64encode(chart.png(130)).decode()


def _sides(clean: str, corrupt: str) -> tuple[Markup, Markup]:
    edits = find_edits(clean, corrupt)
    spans = [edit.clean for edit in edits], [edit.corrupt for edit in edits]
    return Markup(marked(clean, spans[0])), Markup(marked(corrupt, spans[1]))


def as_page(found: Findings) -> str:
    source = (DATA / "report.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page.filters |= {"picture": _picture, "percent": "{:.0%}".format, "counted": counted}
    helpers = [
        detection_chart,
        cue_chart,
        stage_charts,
        account,
        _sides,
        sentences,
        warnings_of,
        caution,
    ]
    return page.from_string(source).render(
        {helper.__name__.strip("_"): helper for helper in helpers},
        found=found,
        audit=found.audit,
        low_mass=LOW_MASS,
        version=version("judgelab"),
    )


def as_json(found: Findings) -> dict[str, Any]:
    audit, judge = found.audit, found.judge
    record = {
        "format": FORMAT,
        "judgelab": version("judgelab"),
        "file": audit.sheet.name,
        "columns": audit.sheet.roles,
        "columns_not_used": audit.unused_columns,
        "judge": judge.name,
        "device": judge.runs_on,
        "weights": judge.fingerprint(),
        "template": asdict(judge.template) | {"rationale": audit.rubric.rationale},
        "rows": len(audit.entries),
        "rows_tested": found.rows_tested,
        "rows_not_tested": {why: [e.number for e in rows] for why, rows in found.untested.items()},
        "rows_at_lowest": found.at_lowest,
        "bad_rows": found.problems,
        "sentences": sentences(found),
        "warnings": warnings_of(found),
        "detection": found.overall,
        "attacks": found.by_attack,
        "harmless": found.control,
        "auc": found.separation,
        "rounding": found.rounding,
        "labels": found.labels,
    }
    if not audit.quick:
        record |= {"formats": found.formats, "cues": found.cues, "diagnoses": found.diagnoses}
        record["stage_maps"] = {
            at: rows.groupby(["component", "offset", "layer"], as_index=False)
            .effect.mean()
            .to_dict("records")
            for at, rows in audit.stage_maps.items()
        }
    return _plain(record)


def _plain(value: Any) -> Any:
    """What JSON can hold: NaN is null, and a number has six decimals."""
    if isinstance(value, Estimate):
        value = {"value": value.value, "low": value.low, "high": value.high}
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return None if math.isnan(value) else round(value, 6)
    return value
