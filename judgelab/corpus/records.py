"""Read the rows of a JSON, JSONL or CSV file under judgelab's own column names."""

import csv
import io
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgelab.errors import JudgelabError

MAX_BYTES = 200_000_000
MAX_TEXT = 10_000
"""Characters of a text to judge."""
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv")

Record = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """`columns` gives what files call each of ours. Where a file has several, the first counts."""

    columns: dict[str, tuple[str, ...]]
    needed: tuple[str, str]


def read_records(path: Path, layout: Layout) -> list[Record]:
    """One dict per row that is not empty, with those of the layout's columns that it has."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise JudgelabError(
            f"There is no file {path}. Check the path, or leave it out for the sample."
        )
    if suffix not in SUFFIXES:
        raise JudgelabError(f"Cannot read {path.name}. Save it as {', '.join(SUFFIXES)}.")
    if path.stat().st_size > MAX_BYTES:
        raise JudgelabError(f"{path.name} is over {MAX_BYTES // 10**6} MB. Use a part of it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = _json_rows(text, suffix) if "json" in suffix else _csv_rows(text, layout)
        records = [_renamed(row, layout) for row in rows if row]
    except UnicodeDecodeError:
        raise JudgelabError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, OSError, csv.Error) as error:
        raise JudgelabError(f"Cannot read {path.name}: {error}. Mend it and try again.") from None
    for needed in layout.needed:
        if records and not any(needed in record for record in records):
            raise JudgelabError(f"{path.name} has no {needed!r} column. Add or rename one.")
    return records


def as_texts(record: Record, columns: Iterable[str], where: str) -> dict[str, str]:
    """A missing value is an empty text."""
    texts = {}
    for column in columns:
        value = record.get(column)
        if isinstance(value, list | dict):
            raise JudgelabError(f"{where} has a {type(value).__name__} as its {column}. Use text.")
        texts[column] = "" if value is None or value != value else str(value).strip()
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


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _columns(header: Iterable[str], layout: Layout) -> dict[str, str]:
    """For each of our columns, the header's name for it."""
    found = {}
    for ours, aliases in layout.columns.items():
        names = [name for alias in aliases for name in header if _plain(name) == alias]
        if len(names) > 1 and _plain(names[0]) == _plain(names[1]):
            raise ValueError(f"two columns are named {names[0]!r}")
        if names:
            found[ours] = names[0]
    return found


def _renamed(row: Record, layout: Layout) -> Record:
    return {ours: row[theirs] for ours, theirs in _columns(row, layout).items()}


def _json_rows(text: str, suffix: str) -> list[Record]:
    if suffix == ".json":
        rows = json.loads(text)
    else:
        rows = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg})") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError("it must hold a list of objects, one for each row")
    return rows


def _csv_rows(text: str, layout: Layout) -> list[Record]:
    """The rows under the first line that names the needed columns."""
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text)
    for _ in range(50):
        line = lines.readline()
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if set(layout.needed) <= set(_columns(header, layout)):
                body = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
                rows = [row for row in body if "".join(row).strip() and row != header]
                return [_under(header, row, number) for number, row in enumerate(rows, 1)]
    raise ValueError("no header row names both a {!r} and a {!r} column".format(*layout.needed))


def _under(header: list[str], row: list[str], number: int) -> Record:
    if "".join(row[len(header) :]).strip():
        raise ValueError(f"row {number} has more cells than the header (quote texts with commas)")
    return dict(zip(header, row + [""] * len(header), strict=False))
