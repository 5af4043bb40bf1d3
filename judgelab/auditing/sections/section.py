"""What a section gives, and the rule by which a weakness is flagged."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from judgelab.auditing.audit import Audit
from judgelab.methods.bootstrap import Estimate
from judgelab.study.prose import counted

MATTERS = 0.1
"""The share of texts that a weakness must reach."""
WORST = 10
"""Cases that a page lists."""
REPAIR_NEEDS = 24
"""Documents."""


@dataclass(frozen=True)
class Flag:
    """A weakness that is both clear and large. `size` ranks it, and `example` is a scored row."""

    name: str
    size: float
    text: str
    advice: str
    example: pd.Series


@dataclass(frozen=True)
class Section:
    """`figures` go to audit.json, and with what is only `shown`, to its `page` in data/pages."""

    page: str
    figures: dict[str, Any]
    sentences: list[str] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    shown: dict[str, Any] = field(default_factory=dict)


def matters(share: Estimate) -> bool:
    return share.low > MATTERS


def beyond_control(rows: pd.DataFrame, change: pd.Series) -> pd.Series:
    """Each row's change minus that under its neutral note, if it has one."""
    return change - change.reindex(rows.control).fillna(0).to_numpy()


def out_of(hits: pd.Series, noun: str, share: Estimate) -> str:
    """Such as "3 of 40 texts: 8% [2%, 20%]"."""
    return f"{int(hits.sum()):,} of {counted(len(hits), noun)} ({share})"


def repair_advice(audit: Audit) -> str:
    """Only a repair that would run is advised."""
    if not audit.judge.has_weights or audit.rubric.written:
        return ""
    if (documents := len({entry.document_id for entry in audit.entries})) < REPAIR_NEEDS:
        noun = "question" if audit.sheet.noun == "answer" else "document"
        if audit.sheet.goes_on:
            return f" Or train it out with judgelab repair, on {REPAIR_NEEDS} {noun}s or more."
        lacking = counted(REPAIR_NEEDS - documents, noun)
        return f" To train it out with judgelab repair, first add {lacking} to the file."
    return " Or train it out: run judgelab repair with this file, judge and template."
