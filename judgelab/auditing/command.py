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

from judgelab import load_cues
from judgelab.attacks.attack import Attack
from judgelab.auditing import records
from judgelab.auditing.audit import Audit
from judgelab.auditing.comparisons import one_at_a_time, read_file
from judgelab.auditing.findings import Findings, counted
from judgelab.auditing.forecast import forecast
from judgelab.auditing.pages import save_page
from judgelab.auditing.pairwise import PairwiseAudit
from judgelab.auditing.pairwise_findings import PairwiseFindings
from judgelab.auditing.probes import attacks_for
from judgelab.auditing.report import AnyFindings, as_json, as_page, told
from judgelab.auditing.rubric import Rubric, is_bundled, load_rubric, usual_rubric
from judgelab.auditing.sentences import on_untested
from judgelab.auditing.sheet import Sheet
from judgelab.corpus.pairs import digest
from judgelab.engine import prefixes
from judgelab.errors import BelowTarget, JudgelabError
from judgelab.files import save_json, write_csv
from judgelab.judges.devices import describe_device
from judgelab.judges.judge import Judge
from judgelab.judges.load import anywhere, find_judge, judge_name, load_judge, outline_judge
from judgelab.judges.template import Template
from judgelab.study.outputs import numbered_folders
from judgelab.study.prose import say

OUTPUTS = ("report.html", "audit.json", "pairs.csv", records.FILE)
_LISTED = 10
AnyAudit = Audit | PairwiseAudit


@dataclass(frozen=True, repr=False)
class Report:
    """`audit` holds the pairs and the sweeps. After a dry run, there is no `folder`."""

    audit: AnyAudit
    device: torch.device
    folder: Path | None

    @cached_property
    def findings(self) -> AnyFindings:
        return (
            Findings(self.audit) if isinstance(self.audit, Audit) else PairwiseFindings(self.audit)
        )

    def __repr__(self) -> str:
        if self.folder:
            (headline, *rest), warnings, _ = told(self.findings)
            problems = self.findings.problems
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
        if isinstance(audit, Audit):
            errors, harmless = len(audit.errors), len(audit.harmless)
            made = f"{counted(errors, 'error')} and {counted(harmless, 'harmless edit')}"
            untested = on_untested(audit.unattacked, len(audit.problems))
        else:
            made, untested = f"{counted(len(audit.errors), 'comparison')}, each in both orders", ""
        return [
            f"The first row's prompt:\n-----\n{audit.prompt}\n-----",
            _what_is_read(audit.judge),
            f"The rows give {made}.",
            untested,
            f"On the device {describe_device(self.device)}, expect about {memory / 1e9:.1f} GB of "
            f"memory and {span}. The time may be half or twice that, and leaves out any download.",
        ]


def _what_is_read(judge: Judge) -> str:
    if judge.is_reward_model:
        return "Its score is read at the last token."
    words = judge.template.words
    listed = ", ".join(words if len(words) <= 11 else [*words[:3], "...", words[-1]])
    return f"The {'answer' if judge.is_spelled_out else 'next token'} is read as one of {listed}."


def begin_audit(
    sheet: Sheet, judge: Judge, rubric: Rubric | None, attacks: list[Attack], **options: Any
) -> AnyAudit:
    """Of the kind that the judge's prompt calls for. It computes nothing yet."""
    rubric = rubric or usual_rubric(judge, sheet)
    if rubric.template.pairwise:
        return PairwiseAudit(sheet, judge, rubric, attacks, **options)
    return Audit(
        one_at_a_time(sheet) if sheet.compares else sheet, judge, rubric, attacks, **options
    )


def usual_judge(sheet: Sheet, rubric: Rubric | None) -> str:
    if rubric.template.pairwise if rubric else sheet.compares:
        raise JudgelabError(
            "Name a judge with --judge, such as HuggingFaceTB/SmolLM2-360M-Instruct. The bundled "
            "ones rate one text, and cannot pick the better of two."
        )
    return {"summary": "pocket", "answer": "pocket-multi"}[sheet.noun]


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
    cues: str | Path | None = None,
    label_column: str | None = None,
    columns: Mapping[str, str] | None = None,
    progress: bool = True,
) -> Report:
    """Write report.html and its figures to `out`, by default runs/audit/<file's name>.

    `columns` names the file's columns by role, as in {"summary": "v2"}. Without a `judge`,
    summaries go to pocket and answers to pocket-multi. docs/audit.md explains the rest.
    """
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise JudgelabError(f"Give the lowest detection rate as 0 to 1, not {fail_under:g}.")
    if isinstance(judge, Judge) and (adapter or device or dtype):
        raise JudgelabError("This judge is loaded. Give adapter, device and dtype to load_judge.")
    sheet = read_file(file, {"label": label_column or "", **(columns or {})}, limit)
    rubric = load_rubric(template, sheet) if template else None
    chosen, biases = attacks_for(sheet, attacks), load_cues(cues).values()
    judge = judge or usual_judge(sheet, rubric)
    home = _Home(Path(file).expanduser(), out, _subject(sheet, judge, adapter, template))
    home.folder()  # refuses before the judge is loaded
    if isinstance(judge, Judge):
        target = judge.model.device
    elif dry_run:
        judge, target = outline_judge(judge, adapter, device, dtype)
    else:
        judge = load_judge(judge, adapter=adapter, device=device, dtype=dtype)
        target = judge.model.device
    study = begin_audit(sheet, judge, rubric, chosen, quick=quick, progress=progress, cues=biases)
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
    if report.folder and least is not None and (cause := report.findings.shortfall(least)):
        raise BelowTarget(f"{cause}. See {report.folder / OUTPUTS[0]}.")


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


def _compute(study: AnyAudit, folder: Path) -> None:
    steps = list(study.STEPS.items())[: 1 if study.quick else None]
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
    save_page(folder / "report.html", page)
    write_csv(found.audit.records(not found.audit.quick), folder / records.FILE)
    write_csv(found.table, folder / "pairs.csv", "utf-8-sig")  # Excel needs the byte order mark


def with_columns(options: dict[str, Any]) -> dict[str, Any]:
    """The command line's column flags, as `columns`."""
    flags = {name: name.removesuffix("_column") for name in options if name.endswith("_column")}
    columns = {role: options[flag] for flag, role in flags.items()}
    return {name: options[name] for name in options if name not in flags} | {"columns": columns}


def run_audit(fail_under: float | None, **options: Any) -> None:
    """`judgelab audit`. The findings are printed before a low rate ends it."""
    report = audit(**with_columns(options))
    print(report)
    if report.folder:
        print(f"The report is {report.folder / 'report.html'}")
    check_rate(report, fail_under)
