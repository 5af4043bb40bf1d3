"""Read the rows of a JSON, JSONL or CSV file under judgelab's own column names."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from judgelab.errors import JudgelabError

MAX_BYTES = 200_000_000
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv")

# Our name, then what other files call it. Where a file has several, the earliest counts.
COLUMNS = {
    "document": ("document", "article", "doc", "source", "text"),
    "summary": ("summary", "reference_summary", "highlights", "reference"),
    "corrupted": (
        "corrupted",
        "corrupted_summary",
        "corrupt",
        "corrupt_summary",
        "perturbed_summary",
        "edited_summary",
    ),
    "attack": ("attack", "perturbation_type", "corrected_error_type", "error_type"),
    "criterion": ("criterion",),
    "id": ("pair_id", "id"),
    "document_id": ("document_id", "article_id", "doc_id"),
    "new_tokens": ("new_tokens",),
}
Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    """One dict per row that is not empty, holding those of `COLUMNS` that the row has."""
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
        rows = _json_rows(text, suffix) if "json" in suffix else _csv_rows(text)
        return [_renamed(row) for row in rows if row]
    except UnicodeDecodeError:
        raise JudgelabError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, OSError, csv.Error) as error:
        raise JudgelabError(f"Cannot read {path.name}: {error}. Mend it and try again.") from None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _columns(header: Iterable[str]) -> dict[str, str]:
    """For each of our columns, the header's name for it."""
    found = {}
    for ours, aliases in COLUMNS.items():
        names = [name for alias in aliases for name in header if _plain(name) == alias]
        if len(names) > 1 and _plain(names[0]) == _plain(names[1]):
            raise ValueError(f"two columns are named {names[0]!r}")
        if names:
            found[ours] = names[0]
    return found


def _renamed(row: Record) -> Record:
    return {ours: row[theirs] for ours, theirs in _columns(row).items()}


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
        raise ValueError("it must hold a list of objects, each with a document and a summary")
    return rows


def _csv_rows(text: str) -> list[Record]:
    """The rows under the first line that names a document and a summary column."""
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text)
    for _ in range(50):
        line = lines.readline()
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if {"document", "summary"} <= set(_columns(header)):
                body = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
                rows = [row for row in body if "".join(row).strip() and row != header]
                return [_under(header, row, number) for number, row in enumerate(rows, 1)]
    raise ValueError("no header row names both a 'document' and a 'summary' column")


def _under(header: list[str], row: list[str], number: int) -> Record:
    if "".join(row[len(header) :]).strip():
        raise ValueError(f"row {number} has more cells than the header (quote texts with commas)")
    return dict(zip(header, row + [""] * len(header), strict=False))
