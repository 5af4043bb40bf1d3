"""The user's file as an audit reads it: the good rows, the bad ones, and their labels."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from judgelab.corpus.cells import BadRow
from judgelab.corpus.columns import Table, cell_text
from judgelab.corpus.edits import respaced
from judgelab.corpus.labels import Scale
from judgelab.corpus.layouts import SIDES, Needs
from judgelab.corpus.pairs import criterion_named, digest
from judgelab.corpus.tables import Row
from judgelab.errors import JudgelabError

MAX_SOURCE = 1_000_000
"""Characters of a row."""
MAX_ROWS = 50_000
_ROLES = ("document", "question", "summary", "reference", "corrupted", "attack", "criterion", "id")
NEEDS = Needs(
    (*_ROLES, *SIDES),
    (("document", "question"), ("summary", "reference")),
    "Name it with --{flag}-column {name}",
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
    more: tuple[tuple[str, str], ...] = ()
    """Further pairs of a better and a worse answer, where the row lists several."""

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
    scale: Scale | None = None
    """That of the labels, if the user or the file's layout has told it."""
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


def collect(table: Table, read: Callable[[Row], Entry], limit: int | None) -> Sheet:
    entries = list[Entry]()
    problems = list[Problem]()
    goes_on = False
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
    texts = {role: table.text(row, role) for role in (*_ROLES, "label") if role in roles}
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
