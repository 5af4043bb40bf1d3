"""`audit`: from the user's file to a report on their judge."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from judgelab.attacks.attack import Attack
from judgelab.auditing.audit import Audit
from judgelab.auditing.findings import Findings, counted
from judgelab.auditing.forecast import forecast
from judgelab.auditing.probes import attacks_for
from judgelab.auditing.report import as_json, as_page
from judgelab.auditing.rubric import is_bundled, load_rubric, usual_rubric
from judgelab.auditing.sentences import on_untested, sentences, warnings_of
from judgelab.auditing.sheet import Sheet, read_sheet
from judgelab.corpus.pairs import digest
from judgelab.engine import prefixes
from judgelab.errors import BelowTarget, JudgelabError
from judgelab.files import replacing, save_json, write_csv
from judgelab.judges.devices import describe_device
from judgelab.judges.judge import Judge
from judgelab.judges.load import anywhere, find_judge, judge_name, load_judge, outline_judge
from judgelab.judges.template import Template
from judgelab.study.outputs import numbered_folders
from judgelab.study.prose import say

OUTPUTS = ("report.html", "audit.json", "pairs.csv")
_LISTED = 10
_STEPS = {
    "scores": "Scoring the errors and harmless edits",
    "diagnoses": "Diagnosing the misses",
    "cue_scores": "Adding bias cues",
    "stage_maps": "Tracing detected errors",
    "other_scores": "Asking in a second format",
}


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
        if self.folder:
            headline, *rest = sentences(self.findings)
            warnings, problems = warnings_of(self.findings), self.findings.problems
        else:
            headline, *rest = self._plan()
            warnings, problems = self.audit.cautions, self.audit.problems
        lines = [headline, *(f"Warning: {warning}" for warning in warnings), self.audit.scope]
        lines += [*filter(None, rest), *map(str, problems[:_LISTED])]
        if len(problems) > _LISTED:
            lines.append(f"The report lists all {len(problems):,} bad rows.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()

    def _plan(self) -> list[str]:
        audit, (seconds, memory) = self.audit, forecast(self.audit, self.device)
        minutes = max(1, round(seconds / 60))
        span = counted(minutes, "minute") if minutes < 120 else f"{minutes / 60:.0f} hours"
        return [
            f"The first row's prompt:\n-----\n{audit.prompt}\n-----",
            f"The next token is read as one of {', '.join(audit.judge.template.words)}.",
            f"The rows give {counted(len(audit.errors), 'error')} and "
            f"{counted(len(audit.harmless), 'harmless edit')}.",
            on_untested(audit.unattacked, len(audit.problems)),
            f"On the device {describe_device(self.device)}, expect about {memory / 1e9:.1f} GB of "
            f"memory and {span}. The time may be half or twice that, and leaves out any download.",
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
    judge = judge or {"summary": "pocket", "answer": "pocket-multi"}[sheet.noun]
    home = _Home(Path(file).expanduser(), out, _subject(sheet, judge, adapter, template))
    home.folder()  # refuses before the judge is loaded
    if isinstance(judge, Judge):
        target = judge.model.device
    elif dry_run:
        judge, target = outline_judge(judge, adapter, device, dtype)
    else:
        judge = load_judge(judge, adapter=adapter, device=device, dtype=dtype)
        target = judge.model.device
    study = Audit(sheet, judge, rubric or usual_rubric(judge, sheet), chosen, quick, progress)
    if dry_run:
        return Report(study, target, None)
    try:
        _compute(study, home.folder())
        report = Report(study, target, home.folder())  # another audit may have ended meanwhile
        _write(report, home)
    except OSError as error:
        raise JudgelabError(f"Cannot write the audit ({error}). Name another folder.") from None
    check_rate(report, fail_under)
    return report


def check_rate(report: Report, least: float | None) -> None:
    if not report.folder or least is None:
        return
    found, page = report.findings, report.folder / OUTPUTS[0]
    if not found.rows_tested or 2 * found.rows_tested < found.rows_to_test:
        raise BelowTarget(
            f"Only {found.rows_tested:,} of {counted(found.rows_to_test, 'row')} could be tested, "
            f"and a detection rate needs half of them. See {page}."
        )
    if not found.overall["rate"].value >= least:
        raise BelowTarget(
            f"{found.overall['dropped']} of {counted(found.overall['tested'], 'error')} were "
            f"detected, which is not {100 * least:g}% or more. See {page}."
        )


def _subject(
    sheet: Sheet,
    judge: str | Path | Judge,
    adapter: str | Path | None,
    template: str | Path | Template | None,
) -> list[str]:
    """What is audited: the column, the judge and the prompt. A file counts by its path."""
    if isinstance(judge, Judge):
        recipe, name = judge.recipe or {}, judge.name
        source, adapter = recipe.get("name"), recipe.get("adapter")
        template = template or (None if is_bundled(judge.template) else judge.template)
    else:
        source, name = judge, judge_name(find_judge(judge), adapter)
    if isinstance(template, Template):
        prompt = template.key
    else:
        path = Path(template or "").expanduser()
        prompt = str(path.resolve()) if path.is_file() else str(template or "")
    folders = [
        anywhere(part) for part in (source, adapter) if part and Path(anywhere(part)).is_absolute()
    ]
    return [sheet.roles["summary"], name, prompt, *folders]


@dataclass(frozen=True)
class _Home:
    """Where an audit goes. It replaces an audit of the same file and subject, and nothing else."""

    file: Path
    out: str | Path | None
    subject: list[str]

    def mark(self, folder: Path) -> str:
        return digest(os.path.relpath(self.file.resolve(), folder.resolve()), self.subject)

    def folder(self) -> Path:
        if not self.out:
            usual = numbered_folders(Path("runs/audit", self.file.stem))
            return next(folder for folder in usual if not self._obstacle(folder))
        if obstacle := self._obstacle(folder := Path(self.out).expanduser()):
            raise JudgelabError(f"{obstacle}. Name another folder with --out.")
        return folder

    def _obstacle(self, folder: Path) -> str:
        there = [path for name in OUTPUTS if (path := folder / name).exists()]
        if not there:
            return ""
        if any(path.samefile(self.file) for path in there):
            return f"The audit would overwrite {self.file}"
        try:
            record = json.loads((folder / "audit.json").read_bytes())
            _, file, judge = record["judgelab"], record["file"], record["judge"]
        except (OSError, ValueError, LookupError, TypeError):
            return f"{there[0]} is not from an audit"
        # An audit without a mark tells only names, which is enough if the user chose the folder.
        named_alike = self.out and [file, judge] == [self.file.name, self.subject[1]]
        if record["made_by"] == self.mark(folder) if "made_by" in record else named_alike:
            return ""
        return f"{folder} holds another audit, of {judge} on {file}"


def _compute(study: Audit, folder: Path) -> None:
    steps = list(_STEPS.items())[: 1 if study.quick else None]
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob("prefixes-????????"):  # by an audit that was killed
        if left.is_dir() and all(p.suffix in (".safetensors", ".part") for p in left.iterdir()):
            shutil.rmtree(left, ignore_errors=True)
    if study.progress:
        print(f"{study.judge.name} runs in {study.judge.runs_on}.", file=sys.stderr, flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="prefixes-", dir=folder) as scratch,
        prefixes.kept_in("" if study.quick else scratch),
    ):
        for number, (table, news) in enumerate(steps, 1):
            if study.progress:
                print(f"[{number}/{len(steps)}] {news}", file=sys.stderr, flush=True)
            getattr(study, table)


def _write(report: Report, home: _Home) -> None:
    found, folder = report.findings, report.folder
    assert folder
    page, record = as_page(found), as_json(found) | {"made_by": home.mark(folder)}
    save_json(folder / "audit.json", record)
    with replacing(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    write_csv(found.table, folder / "pairs.csv", "utf-8-sig")  # Excel needs the byte order mark


def run_audit(fail_under: float | None, **options: Any) -> None:
    """`judgelab audit`. The findings are printed before a low rate ends it."""
    flags = [name for name in options if name.endswith("_column")]
    columns = {name.removesuffix("_column"): options.pop(name) for name in flags}
    report = audit(**options, columns=columns)
    print(report)
    if report.folder:
        print(f"The report is {report.folder / 'report.html'}")
    check_rate(report, fail_under)
