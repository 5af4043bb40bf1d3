"""From conditions on intervals to a verdict: holds, differs, inconclusive or not run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from judgelab.files import write_csv
from judgelab.study.bootstrap import Condition, Estimate, resample
from judgelab.study.outputs import output_folder
from judgelab.study.prose import as_html

MIN_ACCURACY, MIN_DOCUMENTS, MIN_PAIRS = 0.6, 20, 40
UNSETTLED = "an interval does not lie wholly on one side"


def accuracy(scores: pd.DataFrame) -> Estimate:
    """The share of pairs whose clean summary rates higher. A tie is a miss."""
    return Estimate(resample(scores.assign(right=scores.clean > scores.corrupt), "right"), ".0%")


def gate(scores: pd.DataFrame, table: pd.DataFrame, judge: str = "the judge") -> str:
    """Why no claim can rest on `table`, or "" if one can."""
    right = accuracy(scores)
    if not right.above(MIN_ACCURACY).met:
        return f"{judge} orders {right} of pairs correctly, not clearly above {MIN_ACCURACY:.0%}"
    return too_few(table)


def too_few(table: pd.DataFrame) -> str:
    pairs, documents = table.pair_id.nunique(), table.document_id.nunique()
    if pairs < MIN_PAIRS or documents < MIN_DOCUMENTS:
        return (
            f"{pairs} pairs from {documents} documents pass the filters, and a verdict needs "
            f"{MIN_PAIRS} from {MIN_DOCUMENTS}"
        )
    return ""


def floor_or_ceiling(treated: pd.Series, random: pd.Series, what: str) -> str:
    """Why draws of two shares cannot be told apart, or "" if they can."""
    both = treated.iloc[0], random.iloc[0]
    for end, is_there in ("floor", max(both) < 0.05), ("ceiling", min(both) > 0.95):
        if is_there:
            return f"{what} is at the {end}, and so is its random control"
    return ""


@dataclass(frozen=True, repr=False)
class Verdict:
    """`obstacle` is a failed gate, and `missing` says what a claim needs that was not loaded.

    `notes` are shown under it.
    """

    claim: str
    judge: str
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    obstacle: str = ""
    missing: str = ""
    notes: tuple[str, ...] = ()

    @property
    def outcome(self) -> str:
        if self.missing:
            return "not run"
        if self.obstacle or not self.conditions:
            return "inconclusive"
        if any(condition.refuted for condition in self.conditions.values()):
            return "differs"
        return "holds" if all(c.met for c in self.conditions.values()) else "inconclusive"

    @property
    def reason(self) -> str:
        if self.missing or self.obstacle or self.outcome != "inconclusive":
            return self.missing or self.obstacle
        empty = [name for name, c in self.conditions.items() if pd.isna(c.estimate.interval[0])]
        return f"too few pairs pass the filters for {', '.join(empty)}" if empty else UNSETTLED

    @property
    def table(self) -> pd.DataFrame:
        rows = [(name, str(c.estimate), c.wanted, c.outcome) for name, c in self.conditions.items()]
        return pd.DataFrame(rows, columns=["statistic", "ours [95%]", "needed", "condition"])

    def save(self, control: bool = False, folder: Path | None = None) -> Verdict:
        """Write it to the run's verdicts folder, and return it to show it."""
        facts = {"claim": self.claim, "judge": self.judge, "verdict": self.outcome}
        facts["reason"] = self.reason
        rows = self.table.reindex(range(max(1, len(self.conditions)))).assign(**facts)
        name = re.sub(r"\W+", "_", self.claim) + ("_control" if control else "")
        path = (folder or output_folder()) / "verdicts" / f"{name}.csv"
        write_csv(rows[[*facts, *self.table]], path)
        return self

    def __repr__(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.claim}: {self.outcome} on {self.judge}{reason}"

    def _repr_html_(self) -> str:
        rows = self.table.map(as_html).to_html(index=False, escape=False)
        notes = "".join(f"<p>{as_html(note)}</p>" for note in self.notes)
        return f"<p><b>{as_html(repr(self))}</b></p>{rows if self.conditions else ''}{notes}"


def _is_ahead(judging: Verdict, control: Verdict) -> bool:
    """Whether the first condition's interval lies wholly above the control's."""
    own, other = (next(iter(verdict.conditions.values())) for verdict in (judging, control))
    return own.wanted.startswith("above") and own.estimate.low > other.estimate.high


def against_control(judging: Verdict, control: Verdict) -> str:
    """Whether a claim's pattern is particular to judging, from its verdict on both tasks."""
    if judging.outcome == control.outcome == "holds" and _is_ahead(judging, control):
        finding = "clearly stronger in judging, though it holds with no judging in the task too"
    elif judging.outcome == control.outcome == "holds":
        finding = "not particular to judging: it holds with no judging in the task too"
    elif (judging.outcome, control.outcome) == ("holds", "differs"):
        finding = "particular to judging, as far as this control can tell: it fails there"
    elif (judging.outcome, control.outcome) == ("differs", "holds"):
        finding = "not particular to judging: it holds only in the task with no judging in it"
    elif judging.outcome == control.outcome == "differs":
        finding = "found in neither task"
    else:
        finding = (
            f"not shown to be particular to judging (judging: {judging.outcome}; "
            f"control: {control.outcome})"
        )
    return f"The pattern of {judging.claim} is {finding}."
