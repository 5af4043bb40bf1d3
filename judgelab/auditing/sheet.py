"""The user's file as an audit reads it: the good rows, the bad ones, and their labels."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from judgelab.corpus.cells import BadRow, as_keyword
from judgelab.corpus.columns import LABEL_WORDS, Layout, Table, cell_text, open_table
from judgelab.corpus.edits import respaced
from judgelab.corpus.pairs import criterion_named, digest
from judgelab.corpus.tables import Row
from judgelab.errors import JudgelabError
from judgelab.judges.template import Template

MAX_SOURCE = 1_000_000
"""Characters of a row."""
MAX_ROWS = 50_000
LAYOUT = Layout(
    ("document", "question", "summary", "reference", "corrupted", "attack", "criterion", "id"),
    (("document", "question"), ("summary", "reference")),
    "Name the columns with --document-column and --summary-column, or --question-column and "
    "--answer-column, and any reference with --reference-column",
)


@dataclass(frozen=True)
class Entry:
    """A good row. `cells` has its texts by column and by role, but for any that is no text."""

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
    table: Table
    entries: list[Entry]
    problems: list[Problem]
    goes_on: bool
    """Whether the file has more rows past the limit."""
    compares: bool = False
    """Whether each row has two answers. An entry's `summary` is then the better, if one is."""

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def roles(self) -> dict[str, str]:
        return self.table.roles

    @property
    def noun(self) -> str:
        return "answer" if "question" in self.roles else "summary"


def read_sheet(
    path: str | Path, columns: Mapping[str, str] | None = None, limit: int | None = None
) -> Sheet:
    """The first `limit` good rows. `columns` names columns by their role, "answer" among them."""
    table = open_table(path, LAYOUT, columns, rows_to_look_at(limit))
    return collect(table, partial(entry_of, table), limit)


def rows_to_look_at(limit: int | None) -> int:
    """How many rows decide what the columns are."""
    if limit is not None and limit < 1:
        raise JudgelabError(f"The limit is a number of rows: use 1 or more, not {limit}.")
    return min(max(limit or MAX_ROWS, 100), MAX_ROWS + 1)


def collect(table: Table, read: Callable[[Row], Entry], limit: int | None) -> Sheet:
    entries, problems, goes_on = list[Entry](), list[Problem](), False
    for row in table.rows:
        if goes_on := len(entries) == limit:
            break
        if row.number > MAX_ROWS:
            raise JudgelabError(
                f"{table.name} has over {MAX_ROWS:,} rows. Take fewer with --limit."
            )
        try:
            entries.append(read(row))
        except BadRow as cause:
            problems.append(Problem(row.number, row.place, str(cause)))
    if not entries and not problems:
        raise JudgelabError(f"{table.name} has no rows. Add a text to judge.")
    if not entries:
        raise JudgelabError(f"No row of {table.name} can be audited. {problems[0]}")
    return Sheet(replace(table, rows=iter(())), entries, problems, goes_on)


def entry_of(table: Table, row: Row) -> Entry:
    if row.problem:
        raise BadRow(row.problem)
    roles = table.roles
    texts = {role: table.text(row, role) for role in (*LAYOUT.roles, "label") if role in roles}
    for role in ("question" if "question" in roles else "document", "summary", "corrupted"):
        if role in roles and not texts[role]:
            raise BadRow(f"has no {roles[role]}")
    if texts.get("corrupted") == texts["summary"]:
        raise BadRow(f"has the same text as its {roles['summary']} and its {roles['corrupted']}")
    cells = {}
    for name in dict.fromkeys([*table.columns, *row.cells]):
        with suppress(BadRow):  # it matters only if the prompt names it
            cells[name] = cell_text(row, name)
    if sum(map(len, cells.values())) > MAX_SOURCE:
        raise BadRow(f"has over {MAX_SOURCE:,} characters in all")
    return Entry(
        row.number,
        row.place,
        texts | cells,
        table.source(row),
        texts["summary"],
        respaced(texts["summary"], texts["corrupted"]) if "corrupted" in texts else "",
        texts.get("attack", ""),
        criterion_named(texts.get("criterion", "")),
        texts.get("id", ""),
        texts.get("label", ""),
    )


class Labels:
    """`values` by row. A label is a number, one of the judge's answers, or a word such as "pass".

    A row is *bad* if its label is at or below the middle of the labels' scale.
    """

    def __init__(self, entries: Iterable[Entry], template: Template) -> None:
        answers = dict(zip(map(as_keyword, template.answers), template.ratings, strict=False))
        self.values: dict[int, float] = {}
        in_answers = False
        for entry in entries:
            label = as_keyword(entry.label)
            with suppress(ValueError):
                value = (LABEL_WORDS | answers).get(label)
                value = float(label.replace(",", ".").rstrip("%")) if value is None else value
                if math.isfinite(value):
                    self.values[entry.number] = value
                    in_answers |= label in answers
        self.middle = template.middle if in_answers else _middle(set(self.values.values()))
        self.bad = {row for row, value in self.values.items() if value <= self.middle}


def _middle(labels: set[float]) -> float:
    """Of the smallest usual scale that holds them, or of their own range if none lies above that.

    So labels of 4 and 5 are both good, and of 1 and 2 the lower is bad.
    """
    low, high = min(labels, default=0), max(labels, default=0)
    if low < 0:
        return 0
    top = next((top for top in (1, 5, 10, 100) if high <= top), high)
    middle = (top + (1 if top in (5, 10) and low >= 1 else 0)) / 2
    return (low + high) / 2 if low < high <= middle and top > 1 else middle
