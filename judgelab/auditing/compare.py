"""`compare`: two audits of one file, as paired differences on one page."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from judgelab.auditing.measures import BETTER, MARGIN, TOO_FEW, WORSE, Measure, Side, measures
from judgelab.auditing.pages import plain_json, render
from judgelab.auditing.records import outcomes, read_records, usual_pass_mark
from judgelab.auditing.report import FORMAT
from judgelab.auditing.trials import CUE, ERROR, EXPLOIT, UNEDITED
from judgelab.corpus.pairs import HARMLESS, digest
from judgelab.errors import BelowTarget, JudgelabError
from judgelab.files import save_json
from judgelab.folders import Folder
from judgelab.study.outputs import folder_name
from judgelab.study.prose import counted, say

PAGE = "comparison.html"
RECORD = "comparison.json"
FEWEST = 10
"""The documents that a pass needs."""
MOST_LOST = 0.1
"""The share of the old audit's scores that a pass may lack."""
CONSTANT = "telling texts apart, as it gives all of them one score"


@dataclass(frozen=True, repr=False)
class Comparison:
    old: Side
    new: Side
    folder: Path

    @cached_property
    def measures(self) -> list[Measure]:
        found = list(measures(self.old, self.new))
        return [replace(measure, tests=len(found)) for measure in found]

    def named(self, verdict: str) -> list[str]:
        return [measure.name for measure in self.measures if measure.verdict == verdict]

    @property
    def worse(self) -> list[str]:
        """The measures on which the new judge is clearly worse."""
        is_now_constant = self.new.is_constant and not self.old.is_constant
        return self.named(WORSE) + ([CONSTANT] if is_now_constant else [])

    @property
    def rows(self) -> tuple[int, int]:
        """The rows that have a score in the old audit, and those of them that the new one lost."""
        old, new = (set(side.of(ERROR, UNEDITED).row) for side in (self.old, self.new))
        return len(old), len(old - new)

    @property
    def doubt(self) -> str:
        """Why this is no pass even if nothing is `worse`, or ""."""
        rows, lost = self.rows
        if lost > MOST_LOST * rows:
            return f"The new audit lost {lost:,} of the old one's {counted(rows, 'row')}."
        for kind in ERROR, EXPLOIT:
            before, after = (side.unread(kind) for side in (self.old, self.new))
            if after > before + MOST_LOST:
                return f"The new judge gave no score for {after:.0%} of the texts with an {kind}."
        if (documents := self.measures[0].documents if self.measures else 0) < FEWEST:
            return (
                f"Too few rows test it: {counted(documents, 'document')}, where it needs {FEWEST}."
            )
        if few := self.named(TOO_FEW):
            return f"Too few rows test it: it lost much on {few[0]}, which may be chance."
        return ""

    @property
    def table(self) -> pd.DataFrame:
        rows = [
            (m.name, m.cases, m.old.value, m.new.value, *_ends(m), m.verdict) for m in self.measures
        ]
        columns = ["measure", "cases", "old", "new", "difference", "low", "high", "verdict"]
        return pd.DataFrame(rows, columns=columns)

    @property
    def headline(self) -> str:
        if self.worse:
            return f"The new audit is clearly worse on {'; '.join(self.worse)}."
        better = f"The new audit is clearly better on {'; '.join(self.named(BETTER))}."
        return self.doubt or (better if self.named(BETTER) else "Nothing clearly differs.")

    def sentences(self) -> list[str]:
        rows, lost = self.rows
        told = [f"Rows compared: {rows - lost:,}. Rows lost: {lost:,}."]
        return [self.headline, *told, *map(str, self.measures)]

    def page(self, title: str, scope: str, **parts: Any) -> str:
        usual = {"headline": self.headline, "lead": [], "warnings": [], "names": ("Old", "New")}
        details = list(measures(self.old, self.new, by_attack=True))
        figures = {"measures": self.measures, "details": details, "margin": MARGIN}
        return render("comparison", title=title, scope=scope, **usual | figures | parts)

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()


def _ends(measure: Measure) -> tuple[float, float, float]:
    return measure.difference.value, *measure.difference.interval


def compare(
    old: str | Path,
    new: str | Path,
    *,
    out: str | Path | None = None,
    under: str | Path = "runs/compare",
) -> Comparison:
    """Compare two audit folders, and write a page to `out`: by default, a folder `under` that."""
    folders = [_folder(path) for path in (old, new)]
    (before, first), (after, second) = map(_read, folders)
    _check_alike(before, after, *folders)
    before = _marked(before, first, second)
    after = _marked(after, second, first)
    names = [str(folder.resolve()) for folder in folders]
    usual = Path(under, "-and-".join(map(folder_name, names)))
    about = f"a comparison of {before.judge} and {after.judge}"
    folder = Folder(Path(out).expanduser() if out else usual, digest(names), about)
    folder = folder.check([PAGE, RECORD]) if out else folder.or_next([PAGE, RECORD])
    found = Comparison(before, after, folder.path)
    if not found.measures:
        raise JudgelabError(
            f"{folders[0]} and {folders[1]} tested no text in common. Audit with the same attacks."
        )
    rows, lost = found.rows
    scope = (
        f"Old: {before.judge}, in {folders[0].resolve().name}. New: {after.judge}, in "
        f"{folders[1].resolve().name}. They have {counted(rows - lost, 'row')} in common, and the "
        f"new one lost {lost:,}."
    )
    warnings = [
        f"{name} audit: {warning}"
        for name, record in (("Old", first), ("New", second))
        for warning in record.get("warnings", ())
    ]
    for kind in CUE, EXPLOIT:
        if before.of(kind).empty != after.of(kind).empty:
            warnings.append(f"Only one audit has scores under each {kind}, so none are compared.")
    record = {"format": 1, "audits": names, "sentences": found.sentences(), "worse": found.worse}
    record |= {"doubt": found.doubt, "rows_lost": lost, "measures": found.table.to_dict("records")}
    page = found.page(f"Two audits of {second['file']}", scope, warnings=warnings)
    with folder.writing(RECORD) as draft:
        save_json(draft, plain_json(record))
    with folder.writing(PAGE) as draft:
        draft.write_text(page, encoding="utf-8")
    return found


def _folder(given: str | Path) -> Path:
    path = Path(given).expanduser()
    return path.parent if path.is_file() else path


def _read(folder: Path) -> tuple[Side, dict]:
    try:
        record = json.loads((folder / "audit.json").read_bytes())
        if record["format"] > FORMAT:
            raise ValueError(f"it has format {record['format']}, which needs a later judgelab")
        facts = record["judge"], record.get("kind", "rating"), record["template"]["ratings"]
        return Side(*facts, read_records(folder), 0, record.get("pass_at")), record
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {Path(error.filename).name}" if isinstance(error, OSError) else error
        raise JudgelabError(
            f"Cannot read the audit in {folder} ({cause}). Name a folder that judgelab audit wrote."
        ) from None


def _marked(side: Side, own: dict, other: dict) -> Side:
    """An audit with no pass mark gets the other's, if they share a scale, or the usual one."""
    labels = side.of(UNEDITED).label
    halfway = (labels.min() + labels.max()) / 2 if labels.nunique() > 1 else -float("inf")
    side = replace(side, label_middle=own.get("label_middle", other.get("label_middle", halfway)))
    if "pass_at" in own or side.kind != "rating":
        return side
    is_alike = other.get("kind") == "rating" and other["template"]["ratings"] == side.ratings
    mark = other.get("pass_at") if is_alike else None
    mark = usual_pass_mark(side.ratings, side.records) if mark is None else mark
    records = side.records.assign(outcome=outcomes(side.records, mark, side.ratings[0]))
    return replace(side, records=records, pass_at=mark)


def _check_alike(old: Side, new: Side, first: Path, second: Path) -> None:
    if (old.kind == "pairwise") != (new.kind == "pairwise"):
        raise JudgelabError(
            "One judge picks the better of two answers and the other rates one, so they share no "
            "measure. Compare audits of one kind."
        )
    before, after = (
        side.records[side.records.kind.isin([ERROR, HARMLESS, UNEDITED])].groupby("row").first()
        for side in (old, new)
    )
    both = before.join(after.add_suffix("_new"), how="inner")
    for column, what in ("text", "text"), ("document_id", "document or question"):
        if len(unlike := both.index[both[column] != both[f"{column}_new"]]):
            raise JudgelabError(
                f"{first} and {second} are audits of different files: row {unlike[0]} has another "
                f"{what}. Audit one file with both judges."
            )


def run_compare(old: Path, new: Path, out: Path | None) -> None:
    """`judgelab compare`."""
    found = compare(old, new, out=out)
    print(f"{found}\nThe page is {found.folder / PAGE}")
    if found.worse:
        raise BelowTarget(f"{new} is clearly worse on {'; '.join(found.worse)}.")
    if found.doubt:
        raise JudgelabError(f"This is no pass. {found.doubt}")
