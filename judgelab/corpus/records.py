"""A file's rows under judgelab's own column names. One bad row stops the reading."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgelab.corpus.tables import read_rows
from judgelab.errors import JudgelabError

MAX_TEXT = 10_000
"""Characters of a text to judge."""

Record = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """`columns` gives what files call each of ours. Where a file has several, the first counts."""

    columns: dict[str, tuple[str, ...]]
    needed: tuple[str, str]

    def find(self, names: Container[str]) -> dict[str, str]:
        """For each of our columns that is among some plain names, its name there."""
        found = {ours: [a for a in aliases if a in names] for ours, aliases in self.columns.items()}
        return {ours: theirs[0] for ours, theirs in found.items() if theirs}


def read_records(path: Path, layout: Layout) -> list[Record]:
    """One dict per row that is not empty, with those of the layout's columns that it has."""
    wanted = "no header row names both a {!r} and a {!r} column".format(*layout.needed)
    records = []
    for row in read_rows(path, lambda names: set(layout.needed) <= set(layout.find(names)), wanted):
        found = layout.find(row.cells)
        twice = [
            f"two columns are named {name!r}" for name in found.values() if name in row.repeated
        ]
        if row.problem or twice:
            cause = twice[0] if twice else f"{row.place} {row.problem}"
            raise JudgelabError(f"Cannot read {path.name}: {cause}. Mend it and try again.")
        records.append({ours: row.cells[theirs] for ours, theirs in found.items()})
    for needed in layout.needed:
        if records and not any(needed in record for record in records):
            raise JudgelabError(f"{path.name} has no {needed!r} column. Add or rename one.")
    return records


def as_text(value: object) -> str:
    """A missing value is an empty text."""
    return "" if value is None or value != value else str(value).replace("\r\n", "\n").strip()


def as_texts(record: Record, columns: Iterable[str], where: str) -> dict[str, str]:
    texts = {}
    for column in columns:
        value = record.get(column)
        if isinstance(value, list | dict):
            raise JudgelabError(f"{where} has a {type(value).__name__} as its {column}. Use text.")
        texts[column] = as_text(value)
    return texts


def read_texts(path: Path, layout: Layout) -> list[dict[str, str]]:
    """Each row with all of the layout's columns, as short texts."""
    rows = []
    for number, record in enumerate(read_records(path, layout), 1):
        where = f"Row {number} of {path.name}"
        rows.append(as_texts(record, layout.columns, where))
        if max(map(len, rows[-1].values())) > MAX_TEXT:
            raise JudgelabError(f"{where} has a text of over {MAX_TEXT:,} characters. Shorten it.")
    return rows
