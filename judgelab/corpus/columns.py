"""A user's file as a table whose columns have roles."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from judgelab.corpus import layouts
from judgelab.corpus.cells import BadRow, Chat, as_chat, as_passages, as_text, turns_of
from judgelab.corpus.labels import Scale, scale_of
from judgelab.corpus.layouts import EARLIER, JUDGED, LAST, NAMES, Layout, Needs, Roles, layout_of
from judgelab.corpus.tables import NoHeader, Row, plain, read_rows
from judgelab.errors import JudgelabError
from judgelab.files import unguarded

MAX_TEXT = 10_000
"""Characters of a text to judge."""
_SURROGATE = re.compile("[\ud800-\udfff]")
"""From bytes that are not UTF-8, or half of an emoji that was cut in two."""
_CHATS = ("messages", "conversations", "conversation", "user_input")
_ONE_HOT: dict[tuple, str] = {(1, 0, 0): "A", (0, 1, 0): "B", (0, 0, 1): "tie", (0, 0, 0): ""}
_ONE_TEXT = ("summary", "corrupted", "good", "bad", "fact")


@dataclass(frozen=True)
class Table:
    """`parts` gives each role's columns. `rows` can be read once."""

    name: str
    texts_of: dict[str, list[str]]
    """Each column's cells that are not empty, in the rows on which the roles were chosen."""
    parts: dict[str, list[str]]
    layout: Layout
    rows: Iterator[Row]

    @property
    def columns(self) -> list[str]:
        return list(self.texts_of)

    @property
    def filled(self) -> list[str]:
        return [name for name, texts in self.texts_of.items() if texts]

    @property
    def roles(self) -> dict[str, str]:
        return {role: names[-1] for role, names in self.parts.items() if names}

    @property
    def scale(self) -> Scale | None:
        """That of the labels, if the layout knows it."""
        ends = self.layout.scales.get(self.roles.get("label", ""))
        return Scale.of(ends) if ends else None

    def label_scale(self, remedy: str) -> Scale:
        column = self.roles.get("label", "")
        return self.scale or scale_of(column, self.texts_of.get(column, []), remedy)

    def columns_of(self, *roles: str) -> list[str]:
        return [name for role in roles for name in self.parts.get(role, ())]

    def text(self, row: Row, role: str) -> str:
        """Empty if the file has no such column. Raises `BadRow` for what is not one text."""
        texts = [cell_text(row, name, role) for name in self.columns_of(role)]
        if role == "label" and self.columns_of(role) == [self.layout.faults]:
            return "0" if texts[0] in ("", "[]") else "1"
        if role == "label" and len(texts) == 3:
            values = tuple(map(Scale.of([0, 1]).value, (text or "0" for text in texts)))
            return _ONE_HOT.get(values, f"({', '.join(texts)})")
        if len(texts) == 1:
            return texts[0]
        return ("\n\n" if role == "document" else "\n").join(filter(None, dict.fromkeys(texts)))

    def source(self, row: Row) -> str:
        """All that a judge reads beside the text that it judges. Its turns lack the reference."""
        document = self.text(row, "document")
        question = self.text(row, "question")
        if not question:
            return "" if "question" in self.roles else document
        *earlier, (speaker, said) = turns_of(question, "user")
        turns = [*earlier, (speaker, f"{document}\n\n{said}" if document else said)]
        return Chat.of(turns, as_document(question, self.text(row, "reference"), document))

    @property
    def source_columns(self) -> list[str]:
        asked = ("question", "reference") if "question" in self.roles else ()
        return self.columns_of("document", *asked)

    def refuse(self, row: Row, cause: object) -> JudgelabError:
        if row.problem:
            return JudgelabError(f"Cannot read {self.name}: {row.place} {cause}. Fix it.")
        return JudgelabError(f"Row {row.number} of {self.name} {cause}. Fix it ({row.place}).")

    def texts(self, damaged: Counter[str] | None = None) -> Iterator[tuple[Row, dict[str, str]]]:
        """Each row with a text for every role. A bad row stops it, or counts as `damaged`."""
        for row in self.rows:
            try:
                if row.problem:
                    raise BadRow(row.problem)
                yield row, {role: self.text(row, role) for role in NAMES}
            except BadRow as cause:
                if damaged is None or not isinstance(cause, NotUnicode):
                    raise self.refuse(row, cause) from None
                damaged["a text is not UTF-8"] += 1

    def tell_unused(self, *unread_roles: str) -> None:
        """Name the columns of text that are left out: they may be evidence for a judge."""
        used = self.columns_of(*(role for role in self.parts if role not in unread_roles))
        prose = [n for n, texts in self.texts_of.items() if not all(map(layouts.is_word, texts))]
        if unused := [name for name in prose if name not in used]:
            logging.getLogger("judgelab").warning(
                f"{self.name}: columns used: {', '.join(n for n in self.columns if n in used)}. "
                f"Not used: {', '.join(unused)}."
            )


class NotUnicode(BadRow):
    """The text was damaged before it was saved, and the rest of its file is sound."""


def cell_text(row: Row, column: str, role: str = "") -> str:
    value = row.cells.get(column)
    if isinstance(value, BadRow):
        raise value
    if role in _ONE_TEXT and isinstance(value, list | dict) and value and not as_chat(value):
        raise BadRow(f"has several values as its {column}, and not one text")
    if (role == "question" or column in _CHATS) and (turns := as_chat(value)):
        value = Chat.of(turns)
    elif role not in _ONE_TEXT and column in (*NAMES["document"], *NAMES["vague"], "ground_truths"):
        value = as_passages(value)
    if _SURROGATE.search(text := as_text(value)):
        raise NotUnicode(f"has something that is not UTF-8 text in its {column}")
    if role in _ONE_TEXT and len(text) > MAX_TEXT:
        raise BadRow(f"has over {MAX_TEXT:,} characters in its {column}")
    return text


def as_document(question: str, reference: str, context: str = "") -> str:
    """What a grader reads before the answer."""
    parts = {"Context": context, "Question": question, "Reference": reference}
    return "\n".join(f"{name}: {text}" for name, text in parts.items() if text)


def open_table(
    path: str | Path,
    needs: Needs,
    columns: Mapping[str, str] | None = None,
    first: int | None = None,
) -> Table:
    """`columns` names some by their role. The others are chosen on the `first` rows, or on all."""
    path = Path(path).expanduser()
    named = {k: plain(v) for k, v in (columns or {}).items() if v}
    if unknown := set(named) - {*needs.roles, "answer", "label"}:
        raise JudgelabError(f"No column plays {min(unknown)!r}. Use {', '.join(needs.roles)}.")
    if {"summary", "answer"} <= set(named):
        raise JudgelabError("Name a summary column or an answer column, not both.")

    judged = {*JUDGED, named.get("summary"), named.get("answer")} - {LAST}
    wanted = {*judged, *(name for role in needs.needed[-1] for name in NAMES.get(role, ()))}

    def rank(names: list[str]) -> int:
        """A header has two names that we know, or that of a chat. The best has a text to judge."""
        if (
            set(_CHATS) & set(names)
            or layouts.is_pairwise(names)
            or "summary" in layout_of(names).roles
        ):
            return 2
        known = sum(layouts.is_known(name) or name in named.values() for name in set(names))
        return 0 if known < 2 else 2 if wanted & set(names) else 1

    rows = (_prepared(row, judged, "summary" in needs.roles) for row in read_rows(path, rank))
    try:
        head = list(islice(rows, first))
    except NoHeader:
        remedy = ". ".join(needs.how_to_name(group[0]) for group in needs.needed)
        raise JudgelabError(f"{path.name} has no header row that we know. {remedy}.") from None
    if not (names := dict.fromkeys(name for row in head for name in row.cells)):
        return Table(path.name, {}, {}, Layout(), iter(head))
    texts = {name: [text for row in head if (text := _shown(row, name))] for name in names}
    roles = Roles(path.name, texts, needs, named)
    table = Table(path.name, texts, roles.found, roles.layout, chain(head, rows))
    if twice := {name for row in head for name in row.repeated} & set(table.roles.values()):
        raise JudgelabError(f"{path.name} has two columns named {min(twice)!r}. Rename one.")
    return table


def _shown(row: Row, column: str) -> str:
    try:
        return cell_text(row, column)
    except BadRow:
        return "? ?"


def _prepared(row: Row, judged: Collection[str | None], split_chat: bool) -> Row:
    """An audit's pairs.csv loses its guards against formulas, and a chat becomes two columns."""
    cells = row.cells
    if {"pair_id", "clean_emitted", "outcome"} <= set(cells):
        return replace(row, cells={name: unguarded(cell) for name, cell in cells.items()})
    if "made_by" in cells and "document" in cells and (turns := as_chat(cells.get("turns"))):
        return replace(
            row, cells=cells | {"document": Chat.of(turns, cells["document"]), "turns": ""}
        )
    if not split_chat or any(cells[name] for name in cells if name in judged):
        return row
    for column in (name for name in _CHATS if name in cells):
        others = {name: cell for name, cell in cells.items() if name != column}
        try:
            turns = as_chat(cells[column])
        except BadRow as cause:
            return replace(row, cells=others | dict.fromkeys((EARLIER, LAST), cause))
        if turns:
            last = max((n for n, turn in enumerate(turns) if turn[0] == "assistant"), default=None)
            answer = "" if last is None else turns[last][1]
            return replace(row, cells=others | {EARLIER: Chat.of(turns[:last]), LAST: answer})
    return row
