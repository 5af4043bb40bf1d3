"""`audit`: from the user's file to a report on their judge."""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import torch

from judgelab.corpus.attacks import Attack
from judgelab.corpus.sheet import read_sheet
from judgelab.engine import prefixes
from judgelab.errors import JudgelabError
from judgelab.files import replacing, save_json
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge, outline_judge
from judgelab.judges.probes import attacks_for
from judgelab.judges.rubric import load_rubric, usual_rubric
from judgelab.judges.template import Template
from judgelab.study.audit import Audit
from judgelab.study.findings import Findings, counted
from judgelab.study.forecast import forecast
from judgelab.study.outputs import write_csv
from judgelab.study.prose import say
from judgelab.views.lead import sentences, warnings_of
from judgelab.views.report import as_json, as_page

OUTPUTS = ("report.html", "audit.json", "pairs.csv")
_LISTED = 10
_STEPS = {
    "scores": "Scoring the errors and harmless edits",
    "diagnoses": "Diagnosing the misses",
    "cue_scores": "Adding bias cues",
    "stage_maps": "Tracing detected errors",
    "other_scores": "Asking in a second format",
}


class BelowTarget(JudgelabError):
    """The detection rate is under `fail_under`. The report has been written."""


@dataclass(frozen=True, repr=False)
class Report:
    """`audit` holds the pairs and the sweeps. After a dry run, there is no `folder`."""

    audit: Audit
    device: torch.device
    folder: Path | None

    @cached_property
    def findings(self) -> Findings:
        return Findings(self.audit)

    def __repr__(self) -> str:
        found = self.findings if self.folder else None
        warnings = warnings_of(found) if found else self.audit.cautions
        problems = found.problems if found else self.audit.problems
        lines = [*(f"Warning: {warning}" for warning in warnings)]
        lines += sentences(found) if found else self._plan()
        lines += [*map(str, problems[:_LISTED])]
        lines += [f"The report lists all {len(problems):,} bad rows."] * (len(problems) > _LISTED)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()

    def _plan(self) -> list[str]:
        audit, (seconds, memory) = self.audit, forecast(self.audit, self.device)
        minutes = max(1, round(seconds / 60))
        span = counted(minutes, "minute") if minutes < 120 else f"{minutes / 60:.0f} hours"
        return [
            "The first row's prompt:",
            f"-----\n{audit.prompt}\n-----",
            f"The next token is read as one of {', '.join(audit.judge.template.words)}.",
            audit.scope,
            f"They give {counted(len(audit.errors), 'error')} and "
            f"{counted(len(audit.harmless), 'harmless edit')}.",
            f"On the {self.device.type}, expect about {memory / 1e9:.1f} GB of memory and {span}. "
            "The time may be half or twice that, and leaves out any download.",
        ]


def audit(
    file: str | Path,
    judge: str | Path | Judge | None = None,
    *,
    template: str | Path | Template | None = None,
    adapter: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    out: str | Path | None = None,
    limit: int | None = None,
    quick: bool = False,
    dry_run: bool = False,
    fail_under: float | None = None,
    attacks: Iterable[Attack | str] | None = None,
    label_column: str | None = None,
    columns: Mapping[str, str] | None = None,
    progress: bool = True,
) -> Report:
    """Write report.html, audit.json and pairs.csv to `out`, by default runs/audit/<file's name>.

    `columns` names the file's columns by role, as in {"summary": "v2"}. Without a `judge`,
    summaries go to pocket and answers to pocket-multi. docs/audit.md explains the rest.
    """
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise JudgelabError(f"Give the lowest detection rate as 0 to 1, not {fail_under:g}.")
    if isinstance(judge, Judge) and (adapter or device or dtype):
        raise JudgelabError("This judge is loaded. Give adapter, device and dtype to load_judge.")
    sheet = read_sheet(file, {"label": label_column or "", **(columns or {})}, limit)
    rubric = load_rubric(template, sheet) if template else None
    chosen = attacks_for(sheet, attacks)
    folder = Path(out or Path("runs/audit", Path(file).stem)).expanduser()
    _check_folder(folder, Path(file).expanduser())
    judge, target = judge or {"summary": "pocket", "answer": "pocket-multi"}[sheet.noun], None
    if not isinstance(judge, Judge) and dry_run:
        judge, target = outline_judge(judge, device, dtype)
    elif not isinstance(judge, Judge):
        judge = load_judge(judge, adapter=adapter, device=device, dtype=dtype)
    study = Audit(sheet, judge, rubric or usual_rubric(judge, sheet), chosen, quick, progress)
    report = Report(study, target or judge.model.device, None if dry_run else folder)
    if dry_run:
        return report
    try:
        _compute(study, folder)
        _write(report.findings, folder)
    except OSError as error:
        raise JudgelabError(f"Cannot write to {folder} ({error}). Name another folder.") from None
    check_rate(report, fail_under)
    return report


def check_rate(report: Report, least: float | None) -> None:
    if report.folder and least is not None and not report.findings.overall["rate"].value >= least:
        found = report.findings.overall
        raise BelowTarget(
            f"{found['dropped']} of {counted(found['pairs'] - found['at_lowest'], 'error')} were "
            f"detected, which is not {100 * least:g}% or more. See {report.folder / OUTPUTS[0]}."
        )


def _check_folder(folder: Path, file: Path) -> None:
    """An audit replaces an earlier audit's files, and no others."""
    there = [path for name in OUTPUTS if (path := folder / name).exists()]
    if any(path.samefile(file) for path in there):
        raise JudgelabError(f"The audit would overwrite {file}. Name another folder with --out.")
    record = folder / "audit.json"
    if there and not (record.is_file() and b'"judgelab"' in record.read_bytes()[:100]):
        raise JudgelabError(f"{there[0]} is not from an audit. Name another folder with --out.")


def _compute(study: Audit, folder: Path) -> None:
    steps = list(_STEPS.items())[: 1 if study.quick else None]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="prefixes-", dir=folder) as scratch:
        kept = os.environ.get(prefixes.VARIABLE, "" if study.quick else scratch)
        with patch.dict(os.environ, {prefixes.VARIABLE: kept}):
            for number, (table, news) in enumerate(steps, 1):
                if study.progress:
                    print(f"[{number}/{len(steps)}] {news}", file=sys.stderr, flush=True)
                getattr(study, table)


def _write(found: Findings, folder: Path) -> None:
    page, record = as_page(found), as_json(found)
    save_json(folder / "audit.json", record)
    with replacing(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    with replacing(folder / "pairs.csv") as draft:
        write_csv(found.table, draft, "utf-8-sig")  # Excel needs the mark to read it as UTF-8
