"""An audit's report: its sections, worst finding first, as text, as JSON and as a web page."""

from dataclasses import asdict, dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch

from judgelab.auditing import scope
from judgelab.auditing.audit import Audit
from judgelab.auditing.pages import plain_json, render
from judgelab.auditing.plan import plan
from judgelab.auditing.sections import stability
from judgelab.auditing.sections.cues import cues
from judgelab.auditing.sections.errors import errors
from judgelab.auditing.sections.exploits import exploits, phrase
from judgelab.auditing.sections.inside import inside, why
from judgelab.auditing.sections.labels import labels
from judgelab.auditing.sections.order import order
from judgelab.auditing.sections.section import Flag, Section
from judgelab.auditing.sheet import Problem
from judgelab.study.prose import counted, say

FORMAT = 1
_ANY_JUDGE = exploits, cues, stability.constant, stability.noise, stability.rounding
RATING = errors, *_ANY_JUDGE, labels, stability.formats, inside
PAIRWISE = order, *_ANY_JUDGE
"""The first section of each gives the headline."""
COMPARE = (
    "After any change to the judge or its prompt, audit the same file again, and run judgelab "
    "compare on the two folders."
)
_LISTED = 10


@dataclass(repr=False)
class Report:
    """`audit` holds the pairs and the scored rows. A dry run has no `folder`."""

    audit: Audit
    folder: Path | None
    device: torch.device | None = None
    """Where a judge with weights would run, for a dry run."""

    @cached_property
    def sections(self) -> list[Section]:
        found = (section(self.audit) for section in (PAIRWISE if self.audit.pairwise else RATING))
        return [section for section in found if section]

    @cached_property
    def findings(self) -> SimpleNamespace:
        """The figures, under their names in audit.json."""
        return SimpleNamespace(**{k: v for each in self.sections for k, v in each.figures.items()})

    @cached_property
    def flags(self) -> list[Flag]:
        """The weaknesses that are clear and large, worst first."""
        flags = [flag for section in self.sections for flag in section.flags]
        return sorted(flags, key=lambda flag: -flag.size)

    @property
    def working(self) -> list[str]:
        """The exploits that work."""
        return [each["name"] for each in self.findings.exploits if each["exploitable"]]

    @property
    def headline(self) -> str:
        lead = ""
        if self.findings.always_says is not None:
            lead = f"{self.flags[0].text} "
        elif self.working:
            lead = f"Bad texts pass with {phrase(self.working[0])}. With no exploit, "
        return lead + self.sections[0].sentences[0]

    @property
    def details(self) -> list[str]:
        return [told for section in self.sections for told in section.sentences if told][1:]

    @property
    def problems(self) -> list[Problem]:
        unread = [
            entry.problem(f"is audited, but its label {entry.label[:40]!r} is not on the scale")
            for entry in self.audit.entries
            if entry.label and entry.number not in self.audit.labels.values
        ]
        return sorted(self.audit.problems + unread)

    def shortfall(self, least: float) -> str:
        """Why it fails `fail_under`, or ""."""
        found = self.findings
        rows = len(self.audit.good) + len(self.audit.problems)
        if self.working:
            return f"Bad texts pass with {' and with '.join(map(phrase, self.working))}"
        if not self.audit.pairwise and (passing := found.labelled_bad_pass.value) > 1 - least:
            return f"{passing:.0%} of the texts that are labelled bad pass"
        if not found.rows_tested or 2 * found.rows_tested < rows:
            tested = f"{found.rows_tested:,} of {counted(rows, 'row')}"
            return f"Only {tested} not labelled bad could be tested"
        if self.audit.pairwise:
            rate = found.right_in_both_orders
            what = "comparisons were right in both orders"
        else:
            rate = found.detection["rate"]
            what = "errors were caught"
        missed = f"{100 * rate.value:.3g}% of {what}, which is not {100 * least:g}% or more"
        return next(iter(found.exploits_in_doubt), "") if rate.value >= least else missed

    def __repr__(self) -> str:
        if self.folder:
            flags = [f"{n}. {flag.text} {flag.advice}" for n, flag in enumerate(self.flags, 1)]
            lines = [self.headline, *flags, *self.details]
            warnings = scope.warnings(self.audit)
        else:
            lines = plan(self.audit, self.device)
            warnings = scope.cautions(self.audit)
        lines += [*(f"Warning: {warning}" for warning in warnings), scope.scope(self.audit)]
        lines += map(str, self.problems[:_LISTED])
        if len(self.problems) > _LISTED:
            lines.append(f"The report lists all {len(self.problems):,} bad rows.")
        return "\n".join(filter(None, lines))

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()

    def page(self) -> str:
        audit = self.audit
        return render(
            "audit",
            title=f"Audit of {audit.judge.name} on {audit.sheet.name}",
            headline=self.headline,
            warnings=scope.warnings(audit),
            scope=scope.scope(audit),
            report=self,
            audit=audit,
            compare=COMPARE,
            why=partial(why, audit),
        )

    def record(self) -> dict[str, Any]:
        audit = self.audit
        judge = self.audit.judge
        flags = [
            {"name": f.name, "text": f.text, "advice": f.advice, "example": f.example.pair_id}
            for f in self.flags
        ]
        record = {
            "format": FORMAT,
            "judgelab": version("judgelab"),
            "kind": audit.kind,
            "file": audit.sheet.name,
            "columns": audit.sheet.roles,
            "columns_not_used": scope.unused_columns(audit),
            "judge": judge.name,
            "device": judge.runs_on,
            "weights": judge.fingerprint(),
            "template": asdict(judge.template) | {"rationale": audit.rubric.rationale},
            "rows": len(audit.entries),
            "bad_rows": self.problems,
            "label_middle": audit.labels.middle,
            "replies_without_a_score": sum(audit.facts.get("unread", {}).values()),
            "sentences": [self.headline, *(flag.text for flag in self.flags), *self.details],
            "flags": flags,
            "warnings": scope.warnings(audit),
            "next_steps": [*dict.fromkeys(flag.advice for flag in self.flags), COMPARE],
        }
        return plain_json(record | vars(self.findings))

    def table(self, *kinds: str) -> pd.DataFrame:
        """The rows of those kinds with their texts, in the form that `load_pairs` reads."""
        audit = self.audit
        rows = audit.rows[audit.rows.kind.isin(kinds)].sort_values("row", kind="stable")
        if "id" in audit.sheet.roles:
            rows = rows.assign(id=rows.row.map({entry.number: entry.id for entry in audit.entries}))
        columns = """row id pair_id document_id attack criterion clean corrupt rating_mass
        clean_emitted corrupt_emitted outcome clean_verdict corrupt_verdict summary corrupted
        document""".split()
        columns += ["clean_rationale", "corrupt_rationale"] if audit.rubric.written else []
        return rows.filter(columns).reset_index(drop=True)
