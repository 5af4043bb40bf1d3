"""For a judge with weights: which words moved a score, and is a missed error still inside it?"""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from markupsafe import Markup

from judgelab import plot, probe
from judgelab.auditing.audit import Audit
from judgelab.auditing.sections.cues import span_of
from judgelab.auditing.sections.section import Section
from judgelab.auditing.trials import ERROR
from judgelab.corpus.pairs import HARMLESS
from judgelab.engine import can_patch
from judgelab.methods.explain import can_explain, explain
from judgelab.study.prose import shaded_words

MISSES = 20
"""The fewest errors that leave the score as it was."""
DOCUMENTS = 10
"""The fewest documents that have a harmless edit too."""
MOST = 400
"""Pairs to read."""
PLACES = {"at the edit": "edit", "at the last token": "last"}


def inside(audit: Audit) -> Section | None:
    judge = audit.judge
    if audit.quick or not judge.has_weights or judge.is_spelled_out or not can_patch(judge):
        return None
    pairs = audit.pairs.sample(MOST)
    harmless = audit.of(HARMLESS)
    errors = audit.of(ERROR)
    errors = errors[
        errors.pair_id.isin(p.id for p in pairs) & errors.criterion.isin(harmless.criterion)
    ]
    missed = errors[errors.corrupt_emitted >= errors.clean_emitted]
    documents = set(errors.document_id) & {p.document_id for p in pairs if p.attack == HARMLESS}
    if len(missed) < MISSES or len(documents) < DOCUMENTS:
        return None
    found = {
        place: probe(judge, pairs, at, progress=audit.progress).query("errors == 'missed'")
        for place, at in PLACES.items()
    }
    panels = {place: _lines(rows) for place, rows in found.items()}
    title = "Telling missed errors from harmless edits"
    chart = plot.trend(panels, "layer", "reader", title, "AUC", {"guessing": 0.5})
    figures = {"probe": {PLACES[place]: rows.to_dict("records") for place, rows in found.items()}}
    return Section("inside", figures, shown={"chart": chart, "misses": len(missed)})


def why(audit: Audit, row: Mapping[str, Any]) -> Markup:
    """A scored row's last text, with each word shaded by its effect, where that can be had."""
    judge = audit.judge
    text = row["corrupted"]
    if not judge.has_weights or audit.rubric.written or not can_explain(judge):
        return Markup()
    words = explain(judge, row["document"], text, row["criterion"], fields=row["fields"])
    return Markup(shaded_words(text, words, span_of(audit) / 4))


def _lines(rows: pd.DataFrame) -> pd.DataFrame:
    lines = {
        "the probe": rows,
        "the judge's own rating": rows.assign(
            auc=rows.rating_auc, low=rows.rating_low, high=rows.rating_high
        ),
        "the probe on the embeddings": rows.assign(**rows.iloc[0][["auc", "low", "high"]]),
    }
    return pd.concat(line.assign(reader=name, mean=line.auc) for name, line in lines.items())
