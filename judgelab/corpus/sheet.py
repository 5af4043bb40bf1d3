"""The user's file as an audit reads it: what each column is, the good rows, and the bad ones."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from judgelab.corpus.load import LAYOUT
from judgelab.corpus.pairs import digest
from judgelab.corpus.questions import as_document
from judgelab.corpus.records import MAX_TEXT, as_text
from judgelab.corpus.tables import Row, plain, read_rows
from judgelab.errors import JudgelabError

MAX_SOURCE = 1_000_000
"""Characters of all that the judge reads beside the judged text."""
MAX_ROWS = 50_000
_CONTEXTS = ("document", "article", "context", "contexts", "passage")
_SUMMARIES = ("summary", "generated_summary", "model_summary", "reference_summary", "highlights")
NAMES = {
    "document": (*_CONTEXTS, "doc", "source", "source_text", "text"),
    "question": ("question", "prompt", "input", "instruction", "query"),
    "summary": (
        *_SUMMARIES[:3],
        *("answer", "response", "output", "completion", "prediction", "candidate"),
        *("generated_answer", "model_answer", "model_output", "actual_output"),
    ),
    "reference": (
        *("reference_summary", "highlights", "reference", "reference_answer"),
        *("gold", "ground_truth", "expected", "expected_output"),
    ),
    "corrupted": (*LAYOUT.columns["corrupted"], "corrupted_answer"),
    **{role: LAYOUT.columns[role] for role in ("attack", "criterion", "id")},
}
"""The usual names of each column. "summary" is the text that is judged, also if it is an answer."""
_SIDE = re.compile(r"(?:response|answer|output|summary|completion|candidate|text)_?([ab12])")
PAIRWISE = (
    "judgelab audits a judge that rates one text at a time, not one that picks the better of two."
)


def is_pairwise(names: Collection[str]) -> bool:
    sides = {found[1] for name in names if (found := _SIDE.fullmatch(name))}
    return sides >= {"a", "b"} or sides >= {"1", "2"} or set(names) >= {"chosen", "rejected"}


@dataclass(frozen=True)
class Entry:
    """A good row. `cells` are by the file's names, and the other texts by their role."""

    number: int
    place: str
    cells: Mapping[str, str]
    document: str
    summary: str
    corrupted: str = ""
    attack: str = ""
    criterion: str = ""
    id: str = ""
    label: str = ""

    @cached_property
    def document_id(self) -> str:
        return digest(self.document)

    def problem(self, cause: str) -> "Problem":
        return Problem(self.number, self.place, cause)


@dataclass(frozen=True, order=True)
class Problem:
    row: int
    place: str
    cause: str

    def __str__(self) -> str:
        return f"Row {self.row} ({self.place}) {self.cause}."


@dataclass(frozen=True)
class Sheet:
    """`roles` gives the column for each key of `NAMES` that the file has, and for "label"."""

    name: str
    columns: list[str]
    roles: dict[str, str]
    entries: list[Entry]
    problems: list[Problem]
    unread: int
    """Rows after the limit."""

    @property
    def noun(self) -> str:
        return "answer" if "question" in self.roles else "summary"


def read_sheet(
    path: str | Path, columns: Mapping[str, str] | None = None, limit: int | None = None
) -> Sheet:
    """The first `limit` good rows. `columns` names columns by their role, "answer" among them."""
    path, named = Path(path).expanduser(), {k: plain(v) for k, v in (columns or {}).items() if v}
    if unknown := set(named) - {*NAMES, "answer", "label"}:
        raise JudgelabError(f"No column plays {min(unknown)!r}. Use {', '.join(NAMES)} or label.")
    if {"summary", "answer"} <= set(named):
        raise JudgelabError("Name a summary column or an answer column, not both.")
    if limit is not None and limit < 1:
        raise JudgelabError(f"The limit is a number of rows: use 1 or more, not {limit}.")

    def is_header(names: list[str]) -> bool:
        known = {*named.values(), *(name for usual in NAMES.values() for name in usual)}
        return len(known & set(names)) >= 2 or is_pairwise(names)

    rows = read_rows(path, is_header, f"no header row has the columns that we know. {_HOW}")
    if not rows:
        raise JudgelabError(f"{path.name} has no rows. Add a text to judge.")
    names = list(dict.fromkeys(name for row in rows for name in row.cells if name))
    roles = _roles(path.name, names, named) if names else {}
    if twice := {name for row in rows for name in row.repeated} & set(roles.values()):
        raise JudgelabError(f"{path.name} has two columns named {min(twice)!r}. Rename one.")
    if min(len(rows), limit or len(rows)) > MAX_ROWS:
        raise JudgelabError(f"{path.name} has over {MAX_ROWS:,} rows. Take fewer with --limit.")
    entries, problems = list[Entry](), list[Problem]()
    for row in rows:
        if len(entries) == limit:
            break
        if cause := row.problem or _fault(row, roles):
            problems.append(Problem(row.number, row.place, cause))
        else:
            entries.append(_entry(row, roles))
    if not entries:
        raise JudgelabError(f"No row of {path.name} can be audited. {problems[0]}")
    unread = len(rows) - len(entries) - len(problems)
    return Sheet(path.name, names, roles, entries, problems, unread)


_HOW = (
    "An audit needs a document and a summary, or a question and an answer. Name other columns "
    "with --document-column and --summary-column, or --question-column and --answer-column"
)


def _roles(file: str, names: list[str], named: dict[str, str]) -> dict[str, str]:
    has = f"Its columns are {', '.join(names)}"
    if missing := [name for name in named.values() if name not in names]:
        raise JudgelabError(f"{file} has no column {missing[0]!r}. {has}.")
    free = set(names) - set(named.values())
    found = {role: [name for name in usual if name in free] for role, usual in NAMES.items()}
    found |= {"summary" if role == "answer" else role: [name] for role, name in named.items()}
    if len(found["summary"]) > 1:
        raise JudgelabError(
            f"In {file}, {' or '.join(map(repr, found['summary']))} could be the text to judge. "
            "Name it with --summary-column or --answer-column, and any other with "
            "--reference-column."
        )
    if not found["summary"] and is_pairwise(names):
        raise JudgelabError(f"{file} holds pairs to compare. {PAIRWISE} Name one side's column.")
    if not found["summary"] and "reference" not in named:
        found["summary"], found["reference"] = found["reference"], []
    roles = {role: options[0] for role, options in found.items() if options}
    if "summary" not in roles or not {"document", "question"} & set(roles):
        raise JudgelabError(f"Cannot tell what to judge in {file}. {has}. {_HOW}.")
    summarised = "summary" in named or ("answer" not in named and roles["summary"] in _SUMMARIES)
    if summarised and "question" not in named and "question" in roles:
        roles.setdefault("document", roles.pop("question"))
    elif "question" in roles and roles.get("document") not in (*_CONTEXTS, named.get("document")):
        roles.pop("document", None)  # beside a question, a "source" is the name of a data set
    return roles


def _text(value: object) -> str:
    """The same whichever format held it. A list of passages is their paragraphs."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return as_text("\n\n".join(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _fault(row: Row, roles: Mapping[str, str]) -> str:
    texts = {role: _text(row.cells.get(name)) for role, name in roles.items()}
    for role in ("question" if "question" in roles else "document", "summary", "corrupted"):
        if role not in roles:
            continue
        judged, name = role in ("summary", "corrupted"), roles[role]
        if not texts[role]:
            return f"has no {name}"
        if judged and isinstance(row.cells[name], list | dict):
            return f"has several values as its {name}, and not one text"
        if judged and len(texts[role]) > MAX_TEXT:
            return f"has over {MAX_TEXT:,} characters in its {name}"
    if sum(len(_text(cell)) for cell in row.cells.values()) > MAX_SOURCE:
        return f"has over {MAX_SOURCE:,} characters in all"
    if texts.get("corrupted") == texts["summary"]:
        return f"has the same text as its {roles['summary']} and its {roles['corrupted']}"
    return ""


def _entry(row: Row, roles: Mapping[str, str]) -> Entry:
    cells = {name: _text(value) for name, value in row.cells.items()}
    texts = {role: cells.get(name, "") for role, name in roles.items()}
    document, reference = texts.pop("document", ""), texts.pop("reference", "")
    if question := texts.pop("question", ""):
        document = f"Context: {document}\n" * bool(document) + as_document(question, reference)
    return Entry(row.number, row.place, cells, document, **texts)
