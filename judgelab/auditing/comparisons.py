"""Files with two answers a row: chosen and rejected, or a first and a second with any label."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from judgelab.auditing.sheet import (
    LAYOUT,
    Entry,
    Sheet,
    collect,
    entry_of,
    read_sheet,
    rows_to_look_at,
)
from judgelab.corpus.cells import BadRow, as_chat, as_keyword, transcript
from judgelab.corpus.columns import (
    EARLIER,
    LAST,
    HoldsComparisons,
    Layout,
    Table,
    cell_text,
    is_pairwise,
    open_table,
    sides_of,
)
from judgelab.corpus.tables import Row, plain
from judgelab.errors import JudgelabError

BETTER, TIE, UNLABELLED = "labelled better", "labelled a tie", "unlabelled"
"""An entry's `attack`: what the file says of its `summary` against its `corrupted`."""
_SIDES = ("answer_a", "answer_b")
_ROLES = ("document", "question", "reference", "criterion", "id")
_LABELS = ("label", "winner", "preference", "preferred", "better", "choice")
_WINNER = re.compile(
    r"(?:(?:model|answer|response|output|assistant)[ _]?)?[(\[]*([ab12])[)\]]*(?: ?>+ ?[ab])?"
)
_TIE = re.compile(r"(?:tie|draw|equal|same|both|neither|a ?= ?b)\b.*")


def read_file(path: str | Path, columns: Mapping[str, str], limit: int | None) -> Sheet:
    """As one text a row or, where the file has two answers and no such text, as comparisons."""
    named = {role: name for role, name in columns.items() if name}
    if not set(_SIDES) & set(named):
        with suppress(HoldsComparisons):
            sheet = read_sheet(path, named, limit)
            if sheet.roles["summary"] != LAST or not is_pairwise(sheet.table.columns):
                return sheet
    return read_comparisons(path, named, limit)


def read_comparisons(path: str | Path, columns: Mapping[str, str], limit: int | None) -> Sheet:
    named, first = {role: plain(name) for role, name in columns.items()}, rows_to_look_at(limit)
    sides = [named.pop(side, "") for side in _SIDES]
    table = open_table(path, Layout(_ROLES, (), LAYOUT.remedy), named, first)
    a, b = _two_columns(table, sides)
    head = list(islice(table.rows, first))
    roles = table.roles | {"summary": a, "corrupted": b}
    if (a, b) == ("chosen", "rejected"):
        roles.pop("label", None)
    elif label := named.get("label") or next((n for n in _LABELS if n in table.filled), ""):
        roles["label"] = label
        _check_numbering(table.name, label, head)
    if any(len(as_chat(row.cells.get(a))) > 1 for row in head):
        roles["question"] = EARLIER
    if not {"question", "document"} & set(roles):
        raise JudgelabError(
            f"{table.name} has no 'question' column with text in it. Its columns are "
            f"{', '.join(table.columns)}. Name one with --question-column."
        )
    table = replace(table, roles=roles, rows=chain(head, table.rows))
    return replace(collect(table, lambda row: _comparison(table, row), limit), compares=True)


def _two_columns(table: Table, named: list[str]) -> tuple[str, str]:
    sides, found = dict(zip(table.columns, sides_of(table.columns), strict=True)), []
    for name, marks in zip(named, ("a1", "b2"), strict=True):
        names = [name] if name else [n for n in table.filled if sides[n] and sides[n] in marks]
        if len(names) != 1 or names[0] not in sides or names[0] in found:
            raise JudgelabError(
                f"Which two columns of {table.name} hold the answers to compare? It has "
                f"{', '.join(table.columns)}. Name them with --answer-a-column and "
                "--answer-b-column."
            )
        found += names
    return found[0], found[1]


def _check_numbering(file: str, column: str, rows: list[Row]) -> None:
    """Some files count their answers from 0, some write 0 for a tie, and some for "A is worse"."""
    for row in rows:
        with suppress(BadRow):
            if cell_text(row, column) in ("0", "0.0"):
                raise JudgelabError(
                    f"In {file}, a {column} of 0 could mean either answer, or a tie. Write A or 1 "
                    "for the first, B or 2 for the second, and tie for neither."
                )


def _comparison(table: Table, row: Row) -> Entry:
    cells, (a, b) = dict(row.cells), (table.roles[role] for role in ("summary", "corrupted"))
    for column in a, b:
        if (turns := as_chat(cells.get(column))) and turns[-1][0] == "assistant":
            cells[column] = turns[-1][1]
            if cells.setdefault(EARLIER, transcript(turns[:-1])) != transcript(turns[:-1]):
                raise BadRow(f"has chats in its {a} and its {b} that differ before the last answer")
    row = replace(row, cells=cells)
    entry = replace(entry_of(table, row), corrupted=table.text(row, "corrupted"), label="")
    label = "a" if a == "chosen" else as_keyword(table.text(row, "label")).removesuffix(".0")
    if not label or _TIE.fullmatch(label):
        return replace(entry, attack=TIE if label else UNLABELLED)
    if not (winner := _WINNER.fullmatch({"first": "a", "second": "b"}.get(label, label))):
        raise BadRow(f"has the label {label[:40]!r}, which is none of A, B, 1, 2 and tie")
    if winner[1] in "b2":
        entry = replace(entry, summary=entry.corrupted, corrupted=entry.summary)
    return replace(entry, attack=BETTER)


def one_at_a_time(sheet: Sheet) -> Sheet:
    """For a judge that scores each answer alone. The worse answer plays the error's part."""
    kept = [
        replace(entry, attack="worse answer") for entry in sheet.entries if entry.attack == BETTER
    ]
    if not kept:
        raise JudgelabError(
            f"No label in {sheet.name} says which answer is better, and this judge rates one text "
            "at a time. Add labels, name one side's column, or use a pairwise template."
        )
    others = [e.problem("has no better answer") for e in sheet.entries if e.attack != BETTER]
    return replace(sheet, entries=kept, problems=sheet.problems + others)
