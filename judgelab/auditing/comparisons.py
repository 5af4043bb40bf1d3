"""Read a file of one text a row, or of two answers with any label that says which is better."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from os.path import commonprefix
from pathlib import Path
from typing import Any

from judgelab.auditing.sheet import MAX_ROWS, NEEDS, Entry, Sheet, collect, entry_of
from judgelab.corpus.cells import BadRow, Chat, Turn, as_chat, as_passages, as_text, turns_of
from judgelab.corpus.columns import Table, open_table
from judgelab.corpus.labels import Scale, as_number, lean_of
from judgelab.corpus.layouts import EARLIER, NAMES, SIDES
from judgelab.corpus.tables import Row
from judgelab.errors import JudgelabError

# An entry's `attack`: what the file says of its `summary` against its `corrupted`.
BETTER = "labelled better"
TIE = "labelled a tie"
UNLABELLED = "unlabelled"


def read_file(
    path: str | Path,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    ends: str | Sequence | None = None,
    any_labels: bool = False,
) -> Sheet:
    """The first `limit` good rows. `columns` names some by role, and `ends` the labels' scale.

    With `any_labels`, a column that has one of our names for a label need not be named.
    """
    if limit is not None and limit < 1:
        raise JudgelabError(f"The limit is a number of rows: use 1 or more, not {limit}.")
    needs = replace(NEEDS, roles=(*NEEDS.roles, "label")) if any_labels else NEEDS
    table = open_table(path, needs, columns, min(max(limit or MAX_ROWS, 100), MAX_ROWS + 1))
    scale = Scale.of(ends) if ends else table.scale
    if ends and "label" not in table.roles:
        raise JudgelabError("A label scale needs its labels. Name them with --label-column.")
    if SIDES[0] not in table.roles:
        return replace(collect(table, partial(entry_of, table), limit), scale=scale)
    parts = {role: names for role, names in table.parts.items() if role not in SIDES}
    parts |= {"summary": table.parts["answer_a"], "corrupted": table.parts["answer_b"]}
    if not parts.get("question") and not parts.get("document"):
        parts["question"] = [EARLIER]
    table = replace(table, parts=parts)
    read = partial(_comparison, table, scale or _numbering(table))
    return replace(collect(table, read, limit), compares=True)


def _numbering(table: Table) -> Scale:
    """Some files count their answers from 0, some write 0 for a tie, and some sign a strength."""
    column = table.roles.get("label", "")
    usual = Scale.of([1, 2])
    labels = table.texts_of[column] if len(table.columns_of("label")) == 1 else []
    numbers = [label for label in labels if as_number(label) is not None]
    unread = labels and all(lean_of(label) is None for label in labels) and not numbers
    if unread or (numbers and (column not in NAMES["winner"] or None in map(usual.value, numbers))):
        raise JudgelabError(
            f"In {table.name}, the labels in {column!r} could favour either answer. Add "
            "--label-scale=FIRST,SECOND with those that most favour each, such as 0,1 or -3,3."
        )
    return usual


def _answers(table: Table, row: Row, column: str) -> list[list[Turn]]:
    """Each answer in a cell, with the chat that leads to it."""
    listed = table.layout.lists
    cell = row.cells.get(column)
    cell = as_passages(cell) if listed else cell
    if listed == "rounds" and isinstance(cell, list):
        asked = as_passages(row.cells.get(table.roles.get("question", "")))
        asked = asked if isinstance(asked, list) else [asked]
        if len(asked) != len(cell):
            raise BadRow(f"has not as many answers in its {column} as it has questions")
        said = [as_text(text) for both in zip(asked, cell, strict=True) for text in both]
        return [list(zip(["user", "assistant"] * len(cell), said, strict=True))]
    if turns := as_chat(cell):
        if turn := table.text(row, "turn"):
            if not (number := as_number(turn)) or not 0 < 2 * number <= len(turns):
                raise BadRow(f"has no turn {turn[:40]} in its {column}")
            replies = [n for n, (speaker, _) in enumerate(turns) if speaker == "assistant"]
            turns = turns[: max(replies[: int(number)], default=0) + 1]
        if turns[-1][0] != "assistant":
            raise BadRow(f"has a chat in its {column} that does not end with an answer")
        if turns[0][0] != "assistant":
            return [turns]
    elif isinstance(cell, dict) or (isinstance(cell, list) and not table.layout.better):
        raise BadRow(f"has several values as its {column}, and not one text")
    asked = turns_of(table.text(row, "question"), "user")
    texts = cell if isinstance(cell, list) and cell and not turns else [cell]
    return [asked + (turns or [("assistant", as_text(text))]) for text in texts]


def _comparison(table: Table, scale: Scale, row: Row) -> Entry:
    """The turns that both chats share are the question. The rest of each is its answer."""
    a = table.roles["summary"]
    b = table.roles["corrupted"]
    chats: Any = list(product(_answers(table, row, a), _answers(table, row, b)))
    shared: Any = commonprefix([turns[:-1] for turns in chats[0]])
    if not (shared and (shared[0][1] or "question" not in table.roles)):
        raise BadRow("has no question that both answers share. Name one with --question-column")
    pairs = [[Chat.of(turns[len(shared) :]) for turns in both] for both in chats]
    cells = {a: pairs[0][0], b: pairs[0][1], table.roles.get("question", ""): Chat.of(shared)}
    entry = entry_of(table, replace(row, cells=row.cells | cells))
    if table.layout.better in (a, b) and "label" not in table.roles:
        lean = 1 if table.layout.better == a else -1
    elif not entry.label:
        lean = None
    elif (value := scale.value(entry.label)) is not None:
        lean = (value < scale.middle) - (value > scale.middle)
    elif entry.label.removesuffix(".0") in table.layout.ties:
        lean = 0
    elif as_number(entry.label) is not None or (lean := lean_of(entry.label)) is None:
        raise BadRow(f"has the label {entry.label[:40]!r}, which names no answer and is no tie")
    first, *more = [(y, x) if lean and lean < 0 else (x, y) for x, y in pairs]
    attack = UNLABELLED if lean is None else BETTER if lean else TIE
    return replace(
        entry, summary=first[0], corrupted=first[1], attack=attack, label="", more=(*more,)
    )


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
