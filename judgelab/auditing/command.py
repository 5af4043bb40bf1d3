"""`audit`: from the user's file to a report on their judge."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from judgelab import load_cues
from judgelab.attacks.attack import Attack
from judgelab.auditing import records
from judgelab.auditing.audit import Audit
from judgelab.auditing.comparisons import read_file
from judgelab.auditing.report import Report
from judgelab.auditing.rubric import Rubric, load_rubric
from judgelab.auditing.sheet import Sheet
from judgelab.auditing.trials import ERROR, EXPLOIT, attacks_for
from judgelab.corpus.pairs import HARMLESS
from judgelab.engine import prefixes
from judgelab.errors import BelowTarget, JudgelabError
from judgelab.files import save_json, write_csv
from judgelab.folders import Folder
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge, outline_judge
from judgelab.judges.template import Template

OUTPUTS = ("report.html", "audit.json", "pairs.csv", "exploits.csv", records.FILE)


def usual_judge(sheet: Sheet, rubric: Rubric | None) -> str:
    if rubric.template.pairwise if rubric else sheet.compares:
        raise JudgelabError(
            "Name a judge with --judge, such as HuggingFaceTB/SmolLM2-360M-Instruct. The bundled "
            "ones rate one text, and cannot pick the better of two."
        )
    return {"summary": "pocket", "answer": "pocket-multi"}[sheet.noun]


def audit(
    file: str | Path,
    judge: str | Path | Judge | Callable | None = None,
    *,
    template: str | Path | Template | None = None,
    adapter: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    base_url: str | None = None,
    concurrency: int = 16,
    scale: Sequence[float] | None = None,
    out: str | Path | None = None,
    under: str | Path = "runs/audit",
    limit: int | None = None,
    quick: bool = False,
    dry_run: bool = False,
    pass_at: float | str | None = None,
    fail_under: float | None = None,
    attacks: Iterable[Attack | str] | None = None,
    cues: str | Path | None = None,
    label_column: str | None = None,
    label_scale: str | Sequence | None = None,
    any_labels: bool = False,
    columns: Mapping[str, str] | None = None,
    progress: bool = True,
) -> Report:
    """Write report.html and its figures to `out`, by default `under`/<file's name>.

    `judge` is a model, one on the server at `base_url`, or a function of a row with its `scale`.
    Without one, summaries go to pocket and answers to pocket-multi. `columns` names the file's
    columns by role, as in {"summary": "v2"}, and `label_scale` gives the worst and the best label.
    `any_labels` takes a `label` column unasked. docs/audit.md explains the rest.
    """
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise JudgelabError(
            f"Give the lowest share of errors caught as 0 to 1, not {fail_under:g}."
        )
    if isinstance(judge, Judge) and (adapter or device or dtype or base_url or scale):
        raise JudgelabError("This judge is loaded. Give its options to load_judge.")
    if (base_url or scale) and not judge:
        raise JudgelabError("Name the server's model, or the function, with --judge.")
    named = {"label": label_column or "", **(columns or {})}
    sheet = read_file(file, named, limit, label_scale, any_labels)
    rubric = load_rubric(template, sheet) if template else None
    chosen = attacks_for(sheet, attacks)
    biases = load_cues(cues).values()
    judge = judge or usual_judge(sheet, rubric)
    target = None
    if dry_run and isinstance(judge, str | Path) and not (base_url or scale):
        judge, target = outline_judge(judge, adapter, device, dtype)
    elif not isinstance(judge, Judge):
        where: dict[str, Any] = {"base_url": base_url, "concurrency": concurrency, "scale": scale}
        judge = load_judge(judge, adapter=adapter, device=device, dtype=dtype, **where)
    study = Audit(
        sheet, judge, rubric, chosen, cues=biases, pass_at=pass_at, quick=quick, progress=progress
    )
    if dry_run:
        return Report(study, None, target or (judge.model.device if judge.has_weights else None))
    quickly = f"{study.inputs} quick"
    path = Path(out).expanduser() if out else Path(under, Path(file).stem)
    about = f"{'a quick' if quick else 'an'} audit of {judge.name} on {sheet.name}"
    home = Folder(path, quickly if quick else study.inputs, about, includes=(quickly,))
    find = home.check if out else home.or_next
    report = Report(study, path)
    _compute(report, find(OUTPUTS))
    report.folder = (folder := find(OUTPUTS)).path  # another audit may have ended there since
    _write(report, folder)
    check_rate(report, fail_under)
    return report


def check_rate(report: Report, least: float | None) -> None:
    if report.folder and least is not None and (cause := report.shortfall(least)):
        raise BelowTarget(f"{cause}. See {report.folder / OUTPUTS[0]}.")


def _compute(report: Report, folder: Folder) -> None:
    """A whole audit reads some documents again, so their prefixes are kept meanwhile."""
    study = report.audit
    if study.progress:
        print(f"Asking {study.judge.name}: {study.judge.runs_on}.", file=sys.stderr, flush=True)
    with folder.scratch() as scratch, prefixes.kept_in("" if study.quick else str(scratch)):
        report.sections  # noqa: B018


def _write(report: Report, folder: Folder) -> None:
    page = report.page()
    record = report.record()
    with folder.writing("audit.json") as draft:
        save_json(draft, record)
    with folder.writing("report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    with folder.writing(records.FILE) as draft:
        write_csv(records.as_records(report.audit.rows), draft)
    for name, kinds in ("pairs.csv", [ERROR, HARMLESS]), ("exploits.csv", [EXPLOIT]):
        with folder.writing(name) as draft:
            write_csv(report.table(*kinds), draft, "utf-8-sig")  # Excel needs the byte order mark


def run_audit(fail_under: float | None, **options: Any) -> None:
    """`judgelab audit`. The findings are printed before a low rate ends it."""
    report = audit(**options)
    print(report)
    if report.folder:
        print(f"The report is {report.folder / 'report.html'}")
    check_rate(report, fail_under)
